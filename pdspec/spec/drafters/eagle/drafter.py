"""An EAGLE head as a draft model: it drafts from the target's own hidden states."""

import json
import logging

from torch import Tensor

from pdspec.cache.caches import Caches
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.errors import ConfigError
from pdspec.device.batch import ForwardBatch, SamplingTensors
from pdspec.device.request_states import RequestStates
from pdspec.kernels.interface import Kernels
from pdspec.spec.drafter import Draft, Drafter, DraftFiles, Verified
from pdspec.spec.drafters.eagle.config import detect_algorithm, parse_head
from pdspec.spec.drafters.eagle.heads import Eagle, Eagle3, Head
from pdspec.spec.drafters.eagle.token_map import read_token_map
from pdspec.spec.registry import register_draft
from pdspec.spec.tree_drafter import TreeDrafter

log = logging.getLogger(__name__)

_ANY_LENGTH = 2**31 - 1  # a head's config often states fewer positions than it is used for


@register_draft
class EagleDraft(Draft):
    algorithms = ("EAGLE", "EAGLE3")
    network: Head

    def __init__(self, files: DraftFiles, algorithm: str) -> None:
        super().__init__(files, algorithm)
        settings = files.settings
        head = parse_head(files.raw, files.names, algorithm, files.target.config)
        self.identity = (head,)
        if algorithm == "EAGLE3":
            if settings.token_map:
                log.info("No effect, as it is for EAGLE-1 and 2 heads: --speculative-token-map")
            self.network = Eagle3(head, files.target)
        elif settings.token_map:
            token_map = read_token_map(settings.token_map, settings.source)
            self.network = Eagle(head, files.target, token_map)
            self.identity = (head, json.dumps(token_map.tolist()))
        else:
            self.network = Eagle(head, files.target, None)

        self.config = head.layer
        self.logit_columns = self.network.output.vocab_size
        if self.logit_columns < settings.tree.topk:
            raise ConfigError(
                f"--speculative-eagle-topk is {settings.tree.topk}, but the draft has {self.logit_columns} tokens"
            )
        self.maps_tokens = head.offsets or self.network.token_ids is not None
        self.stored_size = head.layer.hidden_size
        self.dialect = head.dialect
        self.reads = head.describe_inputs()
        self.needs = DraftNeeds(
            settings.tree,
            settings.tree.scratch_slots,
            tokens_after_page=1,  # slot i is made from token i + 1
            context_length=_ANY_LENGTH,
            aux_layers=head.aux_layers,
        )

    @classmethod
    def recognise(cls, files: DraftFiles) -> str | None:
        return detect_algorithm(files.raw, files.names, files.target.config)

    def drafter(self, caches: Caches, stored: Tensor | None, states: RequestStates, kernels: Kernels) -> Drafter:
        assert stored is not None
        return EagleDrafter(self, caches, stored, states, kernels)


class EagleDrafter(TreeDrafter):
    """It extends after every step, even if it will not draft, as the target's hidden states do not last."""

    def __init__(
        self, draft: EagleDraft, caches: Caches, stored: Tensor, states: RequestStates, kernels: Kernels
    ) -> None:
        super().__init__(draft.needs, states, kernels)
        self._head = draft.network
        self._stored = stored
        self._extend_pass = caches.bind(self._head.extend)
        self._decode_pass = caches.bind(self._head.decode)

    def add_request(self, req_index: int, draft_computed: int) -> None:
        """Its KV is always level with the target's."""

    def extend(self, verified: Verified, num_tokens: int) -> Tensor:
        layout = self._indexing.lay_out_draft_extend(
            verified.req_indices, verified.num_scheduled_tokens, verified.accepted, verified.root_indices, num_tokens
        )
        last_hidden, *aux_hidden_states = verified.outputs
        inputs = [states[layout.target_indices] for states in aux_hidden_states or [last_hidden]]
        (hidden,) = self._extend_pass(layout.forward_batch, *inputs)
        return hidden[layout.last_indices]

    def store(self, req_indices: Tensor, last_hidden: Tensor) -> None:
        # A request's last computed page never comes from the prefix cache, so it is the request's own, and it moves.
        self._stored[self._indexing.last_pages(req_indices)] = last_hidden

    def resume(self, req_indices: Tensor, num_tokens: int) -> Tensor:
        return self._stored[self._indexing.last_pages(req_indices)]

    def _decode(self, batch: ForwardBatch, parent_hidden: Tensor) -> Tensor:
        return self._decode_pass(batch, parent_hidden)[0]

    def _topk(self, hidden: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        return self._kernels.topk(self._head.logits(hidden), sampling, self.shape.topk, self._head.token_ids)
