"""What EAGLE heads and MTP layers share: one decoder layer over the next token's embedding and a hidden state.

At position i a head takes token i + 1 and the target's hidden state i, and predicts token i + 2.
A draft token takes its parent's hidden state in place of the target's.
"""

from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from pdspec.cache.caches import Caches
from pdspec.core.config import TreeShape
from pdspec.core.draft_needs import ANY_LENGTH, DraftNeeds
from pdspec.core.errors import ConfigError
from pdspec.device.batch import ForwardBatch, ImageTokens, SamplingTensors
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import DraftExtendBatch
from pdspec.kernels.interface import Kernels
from pdspec.layers.base import Borrowed
from pdspec.spec.draft_network import DraftNetwork
from pdspec.spec.drafter import Draft, Drafter, Verified
from pdspec.spec.ranking import Ranking
from pdspec.spec.tree_drafter import TreeDrafter

_M = TypeVar("_M", bound=nn.Module)


class Head(DraftNetwork):
    reads_images: ClassVar[bool] = False  # whether `extend` takes their features, and not the placeholder's embedding

    def extend(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[Tensor]:
        """The hidden states of tokens that the target has computed."""
        raise NotImplementedError

    def extend_kv(self, batch: ForwardBatch, *target_states: Tensor, caches: Caches) -> tuple[()]:
        """Writes the same KV as `extend`, and computes nothing more."""
        raise NotImplementedError

    def decode(self, batch: ForwardBatch, parent_hidden: Tensor, *, caches: Caches) -> tuple[Tensor]:
        """The hidden states of draft tokens."""
        raise NotImplementedError

    def _attach(self, name: str, module: _M) -> Borrowed[_M]:
        """Makes `module` a descendant, under a name that depends on the checkpoint, such as layers.0."""
        *parents, last = name.split(".")
        parent: nn.Module = self
        for part in parents:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(last, module)
        return Borrowed(module)


class HeadDraft(Draft):
    network: Head

    def drafter(self, caches: Caches, stored: Tensor | None, states: RequestStates, kernels: Kernels) -> Drafter:
        assert stored is not None
        return HeadDrafter(self, caches, stored, states, kernels)

    def _state_needs(self, tree: TreeShape, aux_layers: tuple[int, ...]) -> None:
        """Once `network` and `config` are set. With no `aux_layers`, it reads the target's normed last hidden state."""
        self.logit_columns = self.network.output.vocab_size
        if self.logit_columns < tree.topk:
            raise ConfigError(f"--speculative-eagle-topk is {tree.topk}, but the draft has {self.logit_columns} tokens")
        self.stored_size = self.config.hidden_size
        self.needs = DraftNeeds(
            tree,
            tree.scratch_slots,
            tokens_after_page=1,  # slot i is made from token i + 1
            context_length=ANY_LENGTH,
            aux_layers=aux_layers,
        )


class HeadDrafter(TreeDrafter):
    """It extends after every step, even if it will not draft, as the target's hidden states do not last."""

    def __init__(
        self, draft: HeadDraft, caches: Caches, stored: Tensor, states: RequestStates, kernels: Kernels
    ) -> None:
        super().__init__(draft.needs, states, kernels)
        self._head = draft.network
        self._stored = stored
        self._extend_pass = caches.bind(self._head.extend)
        self._extend_images_pass = caches.bind(self._head.extend)
        self._extend_kv_pass = caches.bind(self._head.extend_kv)
        self._decode_pass = caches.bind(self._head.decode)
        self._rank = Ranking(kernels, self.shape.topk, self._head.token_ids, draft.image_placeholder)

    def add_request(self, req_index: int, draft_computed: int) -> None:
        """Its KV is always level with the target's."""

    def extend(self, verified: Verified, num_tokens: int) -> Tensor:
        last_hidden, *aux_hidden_states = verified.outputs
        target_states = aux_hidden_states or [last_hidden]
        if verified.plain_batch:
            self._extend_kv_pass(verified.plain_batch, *target_states)
            return last_hidden
        run = self._extend_kv_pass if verified.kv_only else self._extend_pass
        layout = self._indexing.lay_out_draft_extend(
            verified.req_indices, verified.num_scheduled_tokens, verified.accepted, verified.root_indices, num_tokens
        )
        batch = layout.forward_batch
        if verified.next_images and self._head.reads_images:
            run = self._extend_images_pass
            batch = batch._replace(embeddings=self._embed(layout, verified.next_images, len(last_hidden)))
        outputs = run(batch, *(states.index_select(0, layout.target_indices) for states in target_states))
        return last_hidden if verified.kv_only else outputs[0][layout.last_indices]

    def store(self, req_indices: Tensor, last_hidden: Tensor) -> None:
        # A request's last computed page never comes from the prefix cache, so it is the request's own, and it moves.
        self._stored[self._indexing.last_pages(req_indices)] = last_hidden

    def resume(self, req_indices: Tensor, num_tokens: int) -> Tensor:
        return self._stored[self._indexing.last_pages(req_indices)]

    def _embed(self, layout: DraftExtendBatch, images: ImageTokens, num_target_tokens: int) -> Tensor:
        embeddings = self._head.embedding(layout.forward_batch.tokens)
        hidden_size = embeddings.shape[1]
        features = embeddings.new_zeros(num_target_tokens, hidden_size)
        features.index_copy_(0, images.indices, images.features[:, :hidden_size])
        is_image = features.new_zeros(num_target_tokens, 1, dtype=torch.bool)
        is_image.index_fill_(0, images.indices, True)
        return torch.where(is_image[layout.target_indices], features[layout.target_indices], embeddings)

    def _decode(self, batch: ForwardBatch, parent_hidden: Tensor) -> Tensor:
        return self._decode_pass(batch, parent_hidden)[0]

    def _topk(self, hidden: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        return self._rank(self._head.logits(hidden), sampling)
