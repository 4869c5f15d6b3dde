"""The gated delta net, which a hybrid model has in place of most attention. Each rank has some of its key heads."""

import torch
from torch import Tensor

from pdspec.cache.caches import LayerCache
from pdspec.cache.spec import Recurrent
from pdspec.core.delta_net_config import DeltaNetConfig
from pdspec.core.model_config import ModelConfig
from pdspec.kernels.delta_net import DeltaWeights
from pdspec.layers.base import Layer, Placement, Source
from pdspec.layers.linear import HeadPart, HeadwiseLinear, RowParallelLinear, Split
from pdspec.layers.norm import RMSNorm
from pdspec.quant.interface import StoredTensor, as_slice


class GatedDeltaNet(Layer):
    cache_spec: Recurrent
    weights: DeltaWeights

    def __init__(self, config: ModelConfig, interleaved: bool) -> None:
        """`interleaved` says that the checkpoint's input projections are already in the kernels' order."""
        super().__init__()
        net = config.delta_net
        assert net
        self.cache_spec = Recurrent()
        self._net = net
        qkvz, ba = _interleaved_parts(net) if interleaved else _separate_parts(net)
        self.in_proj_qkvz = HeadwiseLinear(config.hidden_size, net.key_heads, qkvz)
        self.in_proj_ba = HeadwiseLinear(config.hidden_size, net.key_heads, ba)
        self.in_proj_ba.role = "plain"  # it is tiny, and an error in a decay compounds over the tokens
        self.norm = RMSNorm(net.value_dim, config.eps)
        self.out_proj = RowParallelLinear(Split(net.key_heads, net.group * net.value_dim), config.hidden_size)

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        net = self._net
        return {
            f"{path}.conv1d.weight": StoredTensor((net.key_heads * net.channels, 1, net.conv_size)),
            f"{path}.A_log": StoredTensor((net.value_heads,)),
            f"{path}.dt_bias": StoredTensor((net.value_heads,)),
        }

    def load(self, path: str, source: Source) -> None:
        net = self._net
        own = as_slice(source.placement.rank.share(net.key_heads))

        def take(name: str) -> Tensor:
            """In float32, in which some checkpoints keep these whatever the model's dtype."""
            shape = self.tensors(path, source.placement)[f"{path}.{name}"].shape
            return source.checkpoint.take(f"{path}.{name}", *shape, dtype=torch.float32)

        def by_value_head(values: Tensor) -> Tensor:
            return values.view(net.key_heads, -1)[own].flatten().to(self.kernels.device, copy=True)

        keys = net.key_heads * net.key_dim
        parts = take("conv1d.weight").tensor_split([keys, 2 * keys])
        conv = torch.cat([part.view(net.key_heads, -1, net.conv_size) for part in parts], 1)
        self.weights = DeltaWeights(
            conv=conv[own].transpose(1, 2).contiguous().to(self.kernels.device),
            decay_rate=by_value_head(take("A_log").double().exp().float()),  # so that every host rounds alike
            dt_bias=by_value_head(take("dt_bias")),
            norm=self.norm.weight,
            eps=self.norm.eps,
        )

    def forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        """[tokens, hidden_size] to the same."""
        assert cache.states
        qkvz = self.in_proj_qkvz(x)
        ba = self.in_proj_ba(x)
        mixed = self.kernels.delta_net(qkvz, ba, cache.batch, self.weights, cache.states, cache.layer)
        return self.out_proj(mixed)


def _interleaved_parts(net: DeltaNetConfig) -> tuple[list[HeadPart], list[HeadPart]]:
    qkvz = HeadPart("in_proj_qkvz", net.key_heads * net.projected, net.projected)
    ba = HeadPart("in_proj_ba", 2 * net.value_heads, 2 * net.group)
    return [qkvz], [ba]


def _separate_parts(net: DeltaNetConfig) -> tuple[list[HeadPart], list[HeadPart]]:
    keys = net.key_heads * net.key_dim
    values = net.group * net.value_dim  # of one key head
    channels = net.key_heads * net.channels
    qkvz = [
        HeadPart("in_proj_qkv", channels, net.key_dim),
        HeadPart("in_proj_qkv", channels, net.key_dim, start=keys),
        HeadPart("in_proj_qkv", channels, values, start=2 * keys),
        HeadPart("in_proj_z", net.key_heads * values, values),
    ]
    ba = [HeadPart(name, net.value_heads, net.group) for name in ("in_proj_b", "in_proj_a")]
    return qkvz, ba
