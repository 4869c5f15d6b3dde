"""Latent attention (MLA). Each rank has some of the heads, and all keep the same latent vectors."""

from torch import Tensor

from pdspec.cache.caches import LayerCache
from pdspec.cache.spec import Latent
from pdspec.core.model_config import LatentConfig, ModelConfig
from pdspec.kernels.interface import LatentUp, Rotary
from pdspec.layers.base import Layer, Placement, Source
from pdspec.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear, Split
from pdspec.layers.matrix import MatrixLayer
from pdspec.layers.norm import RMSNorm
from pdspec.layers.rope import shared_rope_table
from pdspec.quant.extras import kv_scale_tensors, read_kv_scales
from pdspec.quant.interface import Shard, StoredTensor

_NORM_EPS = 1e-6  # of the two norms inside, whatever rms_norm_eps is


class _UpProjections(MatrixLayer):
    """kv_b_proj, which makes each head's key and value of a latent vector. Its key half is multiplied transposed."""

    up: LatentUp
    role = "plain"

    def __init__(self, heads: int, latent: LatentConfig) -> None:
        super().__init__()
        self._outputs = Split(heads, latent.nope_dim + latent.value_dim)
        self._latent = latent

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        inputs = self._latent.kv_rank
        return [Shard(path, self._outputs.size, inputs, self._outputs.own(path, placement), range(inputs))]

    def load(self, path: str, source: Source) -> None:
        weight = self.read_weight(path, source)
        assert isinstance(weight, Tensor)
        by_head = weight.unflatten(0, (-1, self._outputs.unit_size))  # [heads, nope_dim + value_dim, kv_rank]
        self.up = self.kernels.pack_latent(*by_head.tensor_split([self._latent.nope_dim], 1))


class LatentAttention(Layer):
    cache_spec: Latent

    def __init__(self, config: ModelConfig, latent: LatentConfig) -> None:
        super().__init__()
        self.cache_spec = Latent(latent.kv_rank + latent.rope_dim)
        self._config = config
        self._latent = latent
        self._score_scale = config.attention_scale or config.head_dim**-0.5

        queries = Split(config.heads, config.head_dim)
        if latent.q_rank:
            self.q_a_proj = ReplicatedLinear(config.hidden_size, latent.q_rank, config.qkv_bias)
            self.q_a_layernorm = RMSNorm(latent.q_rank, _NORM_EPS)
            self.q_b_proj = ColumnParallelLinear(latent.q_rank, {"q_b_proj": queries})
        else:
            self.q_proj = ColumnParallelLinear(config.hidden_size, {"q_proj": queries})
        self.kv_a_proj_with_mqa = ReplicatedLinear(config.hidden_size, self.cache_spec.head_dim, config.qkv_bias)
        self.kv_a_layernorm = RMSNorm(latent.kv_rank, _NORM_EPS)
        self.kv_b_proj = _UpProjections(config.heads, latent)
        self.o_proj = RowParallelLinear(Split(config.heads, latent.value_dim), config.hidden_size, config.output_bias)

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        return kv_scale_tensors(path, placement.specs) if placement.scales_kv else {}

    def load(self, path: str, source: Source) -> None:
        key_scale = 1.0  # a latent vector is a key and a value at once, and takes the key's scale
        if source.placement.scales_kv:
            key_scale, _ = read_kv_scales(path, source.placement.specs, source.checkpoint)
        self._rotary = Rotary(
            shared_rope_table(self._config.rope, self._latent.rope_dim, source, self.kernels.device),
            k_norm=self.kv_a_layernorm.weight,
            eps=_NORM_EPS,
            key_scale=key_scale,
            interleaved=self._latent.rope_interleaved,
        )

    def forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        """[tokens, hidden_size] to the same."""
        kv, layer, batch, _ = cache
        self.store(x, cache)
        q = self._queries(x)
        attended = self.kernels.latent_attention(
            q, batch, self._rotary, self.kv_b_proj.up, kv, layer, self._score_scale
        )
        return self.o_proj(attended)

    def store(self, x: Tensor, cache: LayerCache) -> None:
        """Only writes the tokens' latent vectors."""
        kv, layer, batch, _ = cache
        self.kernels.store_latent(self.kv_a_proj_with_mqa(x), batch, self._rotary, kv, layer)

    def _queries(self, x: Tensor) -> Tensor:
        if self._latent.q_rank:
            return self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        return self.q_proj(x)
