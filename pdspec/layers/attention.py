"""Grouped-query attention over paged KV. Under tensor parallelism each rank has some of the heads."""

import dataclasses

import torch
from torch import Tensor

from pdspec.cache.caches import LayerCache
from pdspec.cache.spec import Paged
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.core.model_config import ModelConfig
from pdspec.core.rope_config import RopeConfig
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import Rotary
from pdspec.layers.base import Layer, Placement, Source
from pdspec.layers.linear import ColumnParallelLinear, RowParallelLinear, Split
from pdspec.layers.norm import RMSNorm
from pdspec.layers.rope import shared_rope_table
from pdspec.quant.extras import kv_scale_tensors, read_kv_scales
from pdspec.quant.interface import StoredTensor, as_slice


class Attention(Layer):
    cache_spec: Paged

    def __init__(
        self,
        config: ModelConfig,
        window: int,
        rope: RopeConfig | None,
        inputs: int | None = None,
        norm_offset: float = 0.0,
        stores_alone: bool = False,
    ) -> None:
        """With no `rope`, the layer has no position embedding. `inputs` defaults to the hidden size.

        `stores_alone` keeps a second copy of the key and value projections, so that `store` computes no queries.
        """
        super().__init__()
        self.cache_spec = Paged(config.kv_heads, config.head_dim, window)
        self._config = config
        self._rope = rope

        queries = Split(config.heads, config.head_dim, lambda rank, heads: rank.query_heads(heads, config.kv_heads))
        keys = Split(config.kv_heads, config.head_dim, Rank.kv_heads)
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = ColumnParallelLinear(inputs or config.hidden_size, projections, config.qkv_bias)
        self.kv_proj = None
        if stores_alone:
            projections = {"k_proj": keys, "v_proj": keys}
            self.kv_proj = ColumnParallelLinear(inputs or config.hidden_size, projections, config.qkv_bias)
        self.o_proj = RowParallelLinear(queries, config.hidden_size, config.output_bias)
        if config.qk_norm:
            self.q_norm = RMSNorm(config.head_dim, config.eps, norm_offset)
            self.k_norm = RMSNorm(config.head_dim, config.eps, norm_offset)

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        tensors = kv_scale_tensors(path, placement.specs) if placement.scales_kv else {}
        if self._config.sinks:
            tensors[f"{path}.sinks"] = StoredTensor((self._config.heads,))
        return tensors

    def load(self, path: str, source: Source) -> None:
        config = self._config
        self.rope_table = table = shared_rope_table(self._rope, config.head_dim, source, self.kernels.device)
        self._rotary = Rotary(table)
        if config.qk_norm:  # the kernel that rotates queries and keys also normalises them
            self._rotary = Rotary(table, self.q_norm.weight, self.k_norm.weight, config.eps)

        self._sinks = None
        if config.sinks:
            own = as_slice(source.placement.rank.query_heads(config.heads, config.kv_heads))
            sinks = source.checkpoint.take(f"{path}.sinks", config.heads, own=(own,))
            self._sinks = sinks.to(self.kernels.device, torch.float32)

        self._score_scale = config.attention_scale
        if source.placement.scales_kv:
            key_scale, value_scale = read_kv_scales(path, source.placement.specs, source.checkpoint)
            self._rotary = dataclasses.replace(self._rotary, key_scale=key_scale, value_scale=value_scale)
            self._score_scale = (config.attention_scale or config.head_dim**-0.5) * key_scale

    def forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        """[tokens, inputs] to [tokens, hidden_size]."""
        return self.o_proj(self.attend(x, cache))

    def attend(self, x: Tensor, cache: LayerCache) -> Tensor:
        """[tokens, this rank's heads * head_dim]"""
        kv, layer, batch, _ = cache
        qkv = self.qkv_proj(x)
        q = self.kernels.rope_and_store(qkv, batch, self._rotary_of(batch), kv, layer)
        attended = self.kernels.attention(q, batch, kv, layer, self.cache_spec.window, self._score_scale, self._sinks)
        if self._rotary.value_scale != 1:
            self.kernels.scale(attended, self._rotary.value_scale)
        return attended

    def store(self, x: Tensor, cache: LayerCache) -> None:
        """Only writes the tokens' KV."""
        kv, layer, batch, _ = cache
        self.kernels.rope_and_store((self.kv_proj or self.qkv_proj)(x), batch, self._rotary_of(batch), kv, layer)

    def _rotary_of(self, batch: ForwardBatch) -> Rotary:
        if batch.rope_table is None:
            return self._rotary
        return dataclasses.replace(self._rotary, table=batch.rope_table)


def require_heads(config: ModelConfig, ranks: int) -> None:
    if config.delta_net and ranks > config.delta_net.key_heads:
        raise ConfigError(
            f"--tp-size {ranks} leaves a rank with none of a delta net's {config.delta_net.key_heads} key heads"
        )
    for number in range(ranks):
        if not Rank(number, ranks).query_heads(config.heads, config.kv_heads):
            raise ConfigError(
                f"--tp-size {ranks} leaves a rank with none of a network's {config.heads} attention heads"
            )
