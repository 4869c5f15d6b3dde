"""A smaller model of the same vocabulary, with its own KV in the target's pages."""

import logging

import torch
from torch import Tensor

from pdspec.cache.caches import Caches
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.errors import ConfigError
from pdspec.device.batch import ForwardBatch, SamplingTensors
from pdspec.device.request_states import RequestStates
from pdspec.kernels.interface import Kernels
from pdspec.layers.causal_lm import CausalLM
from pdspec.models.registry import build_model, parse_config
from pdspec.spec.drafter import Draft, Drafter, DraftFiles, Verified
from pdspec.spec.ranking import Ranking
from pdspec.spec.registry import register_draft
from pdspec.spec.tree_drafter import TreeDrafter

log = logging.getLogger(__name__)

_VOCAB_PADDING = 1024  # models of one family often pad one vocabulary to different sizes, but by less than this


@register_draft
class StandaloneDraft(Draft):
    algorithms = ("STANDALONE",)
    network: CausalLM
    dialect = "a standalone model"

    def __init__(self, files: DraftFiles, algorithm: str) -> None:
        super().__init__(files, algorithm)
        if files.settings.token_map:
            log.info("No effect, as a standalone draft keeps its whole vocabulary: --speculative-token-map")
        self.config = parse_config(files.raw)
        if self.config.delta_net:
            raise ConfigError(
                f"a standalone draft cannot be a hybrid model ({self.config.model_type}), as a draft keeps no "
                "recurrent state; use the target's MTP layer, a trained draft, or --speculative-algorithm NGRAM"
            )
        vocab_size = self.config.vocab_size
        target_vocab_size = files.target.config.vocab_size
        if abs(vocab_size - target_vocab_size) > _VOCAB_PADDING:
            raise ConfigError(f"the draft's vocab_size is {vocab_size}, but the target's is {target_vocab_size}")

        self.network = build_model(self.config)
        self.identity = (self.config,)
        self.logit_columns = min(vocab_size, target_vocab_size)
        # It reads the newest token at once, which the target does only in its next step.
        tree = files.settings.tree
        self.needs = DraftNeeds(tree, tree.scratch_slots, draft_slots_ahead=1, context_length=self.config.max_positions)

    @classmethod
    def recognise(cls, files: DraftFiles) -> str | None:
        """Nothing marks one. It is what remains."""
        return None

    def drafter(self, caches: Caches, stored: Tensor | None, states: RequestStates, kernels: Kernels) -> Drafter:
        return StandaloneDrafter(self, caches, states, kernels)


class StandaloneDrafter(TreeDrafter):
    def __init__(self, draft: StandaloneDraft, caches: Caches, states: RequestStates, kernels: Kernels) -> None:
        super().__init__(draft.needs, states, kernels)
        self._network = draft.network
        self._vocab_size = draft.logit_columns
        self._rank = Ranking(kernels, self.shape.topk, None, draft.image_placeholder)
        self._forward = caches.bind(draft.network)
        self._draft_computed = torch.zeros_like(states.lengths)

    def add_request(self, req_index: int, draft_computed: int) -> None:
        self._draft_computed[req_index].fill_(draft_computed)

    def extend(self, verified: Verified, num_tokens: int) -> Tensor:
        return self._catch_up(verified.req_indices, verified.draft_extends, num_tokens)

    def store(self, req_indices: Tensor, last_hidden: Tensor) -> None:
        """Nothing is needed: `resume` computes the hidden state from the newest token."""

    def resume(self, req_indices: Tensor, num_tokens: int) -> Tensor:
        return self._catch_up(req_indices, req_indices != self._states.padding_index, num_tokens)

    def _catch_up(self, req_indices: Tensor, wanted: Tensor, num_tokens: int) -> Tensor:
        """It needs only tokens from the target, so it can fall behind for as long as drafting would not pay."""
        states = self._states
        draft_computed = self._draft_computed[req_indices]
        backlog = states.lengths[req_indices] + self._slots_ahead - draft_computed
        counts = backlog * wanted

        run = states.spread(req_indices, counts, num_tokens)
        positions = self._draft_computed[run.req_indices] + run.offsets
        self._draft_computed[req_indices] = draft_computed + counts
        tokens = states.tokens[run.req_indices, positions]
        hidden = self._run(states.causal_batch(run, tokens, positions))

        last_indices = (run.starts + counts - 1).clamp(min=0)
        return hidden[last_indices]

    def _decode(self, batch: ForwardBatch, parent_hidden: Tensor) -> Tensor:
        return self._run(batch)

    def _topk(self, hidden: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        logits = self._network.logits(hidden)[:, : self._vocab_size].contiguous()
        return self._rank(logits, sampling)

    def _run(self, batch: ForwardBatch) -> Tensor:
        tokens = batch.tokens.clamp(max=self._vocab_size - 1)  # the target may have ids that the draft lacks
        return self._forward(batch._replace(tokens=tokens))[0]
