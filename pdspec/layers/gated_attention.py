"""Attention whose output is multiplied by a sigmoid. The checkpoint's q_proj has each head's query, then its gate."""

from torch import Tensor

from pdspec.cache.caches import LayerCache
from pdspec.core.layout import Rank
from pdspec.core.model_config import ModelConfig
from pdspec.layers.attention import Attention
from pdspec.layers.linear import HeadPart, HeadwiseLinear, Split


class GatedAttention(Attention):
    def __init__(self, config: ModelConfig, norm_offset: float) -> None:
        super().__init__(config, 0, config.rope, norm_offset=norm_offset)
        size = config.head_dim

        def query_heads(rank: Rank, heads: int) -> range:
            return rank.query_heads(heads, config.kv_heads)

        queries = HeadPart("q_proj", 2 * config.heads * size, size, stride=2 * size)
        gates = queries._replace(start=size)
        keys = Split(config.kv_heads, size, Rank.kv_heads)
        then = {"k_proj": keys, "v_proj": keys}
        self.qkv_proj = HeadwiseLinear(config.hidden_size, config.heads, [queries], query_heads, then, config.qkv_bias)
        self.gate_proj = HeadwiseLinear(config.hidden_size, config.heads, [gates], query_heads, bias=config.qkv_bias)

    def forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        gated = self.kernels.sigmoid_gate(self.attend(x, cache), self.gate_proj(x))
        return self.o_proj(gated)
