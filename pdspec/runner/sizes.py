"""The shapes that one rank's kernels will be given. They follow from configs, so no weights need be loaded."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from pdspec.core.config import MASK_BITS, EngineConfig, TreeShape
from pdspec.core.errors import ConfigError
from pdspec.core.layout import PageLayout, Part, Rank
from pdspec.core.model_config import ModelConfig, parse_config, resolve_dtype
from pdspec.kernels.interface import Kernels
from pdspec.layers.linear import require_heads
from pdspec.loader import hub
from pdspec.spec.registry import DraftCheckpoint


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    bias: bool = False
    gated: bool = False


@dataclass(frozen=True)
class Sizes:
    config: EngineConfig
    rank: Rank
    dtype: torch.dtype  # of weights and KV
    target: ModelConfig
    draft: DraftCheckpoint | None
    tree: TreeShape | None  # that a draft model grows
    layout: PageLayout
    context_length: int

    @classmethod
    def read(cls, config: EngineConfig, kernels: Kernels) -> "Sizes":
        raw = hub.read_config(config.model)
        target = parse_config(raw)
        dtype = getattr(torch, resolve_dtype(raw, config.dtype))
        context_length = config.context_length or target.max_positions
        if context_length > target.max_positions:
            raise ConfigError(
                f"--context-length is {context_length}, but the model has {target.max_positions} positions"
            )
        settings = config.speculation.draft
        draft = DraftCheckpoint(settings, target, dtype) if settings else None
        tree = settings.tree if settings else None
        layout = _page_layout(target, draft, config.scheduler.page_size, dtype, kernels.activation_dtype(dtype))
        sizes = cls(config, kernels.group.rank, dtype, target, draft, tree, layout, context_length)
        for network in sizes.networks:
            require_heads(network, sizes.rank.size)
        return sizes

    @property
    def page_bytes(self) -> int:
        return self.layout.page_bytes(self.rank)

    @property
    def lead(self) -> int:
        """The slots by which a draft model's KV runs ahead of the target's."""
        return 1 if self.draft and not self.draft.head else 0

    @property
    def page_size(self) -> int:
        return self.config.scheduler.page_size

    @property
    def nodes(self) -> int:
        """Of the widest tree."""
        return self.config.speculation.max_nodes

    @property
    def slots(self) -> int:
        """Past the last position reach a last step's accepted path, one more step in flight, and its drafting."""
        return self.context_length + 3 * MASK_BITS + 2 + self.page_size

    @property
    def networks(self) -> list[ModelConfig]:
        """In the order of their parts of a page."""
        return [self.target, self.draft.network] if self.draft else [self.target]

    @property
    def widths(self) -> list[int]:
        """Of the rows that are normalised."""
        widths = {network.width for network in self.networks}
        if self.draft and self.draft.head and self.draft.head.norm_joined:
            widths.add(3 * self.target.width)
        return sorted(widths)

    def heads(self, network: ModelConfig) -> tuple[int, int]:
        """This rank's query heads and KV heads."""
        queries = self.rank.query_heads(network.heads, network.kv_heads)
        return len(queries), len(self.rank.kv_heads(network.kv_heads))

    def matrices(self) -> list[MatrixShape]:
        """Each different one, as this rank holds it."""
        target = self.target
        found = self._decoder(target, target.width, target.vocab_size)
        if self.draft:
            network = self.draft.network
            head = self.draft.head
            attention_inputs = 2 * network.width if head and head.taps else network.width
            found += self._decoder(network, attention_inputs, self.draft.logit_columns)
            if head:
                features = 3 if head.taps else 2
                found.append(MatrixShape(network.width, features * target.width, head.fc_bias))
        return list(dict.fromkeys(found))

    def _decoder(self, network: ModelConfig, attention_inputs: int, vocab: int) -> list[MatrixShape]:
        heads, kv_heads = self.heads(network)
        inner = len(self.rank.share(network.mlp_width))
        return [
            MatrixShape((heads + 2 * kv_heads) * network.head_dim, attention_inputs, network.qkv_bias),
            MatrixShape(network.width, heads * network.head_dim, network.output_bias),
            MatrixShape(inner, network.width, network.mlp_bias, gated=True),
            MatrixShape(network.width, inner, network.mlp_bias),
            MatrixShape(-(-vocab // self.rank.size), network.width),
        ]


def _page_layout(
    target: ModelConfig, draft: DraftCheckpoint | None, page_size: int, dtype: torch.dtype, activations: torch.dtype
) -> PageLayout:
    def kv(name: str, network: ModelConfig) -> Part:
        return Part(name, dtype_name(dtype), network.kv_heads, (network.layers, 2, page_size, network.head_dim))

    parts = [kv("target", target)]
    if draft:
        parts.append(kv("draft", draft.network))
    if draft and draft.head:
        parts.append(Part("frontier", dtype_name(activations), 1, (draft.network.width,)))
    return PageLayout(tuple(parts))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
