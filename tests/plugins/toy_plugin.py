"""A plugin from outside the package: a model family and a weight format. docs/architecture.md quotes both."""

import torch

from pdspec.core.model_config import ModelConfig
from pdspec.kernels.quantized import Form, Quantized
from pdspec.layers.attention import Attention
from pdspec.layers.base import Layer
from pdspec.layers.causal_lm import CausalLM, DecoderLayer
from pdspec.layers.linear import ColumnParallelLinear, RowParallelLinear, Split
from pdspec.models.registry import register_model
from pdspec.quant.interface import StoredTensor, as_slice
from pdspec.quant.registry import register_format
from pdspec.quant.unquantized import Plain


class SquaredReluMLP(Layer):
    def __init__(self, config):
        super().__init__()
        intermediate = Split(config.intermediate_size)
        self.up_proj = ColumnParallelLinear(config.hidden_size, {"up_proj": intermediate})
        self.down_proj = RowParallelLinear(intermediate, config.hidden_size)

    def forward(self, x):
        x = torch.relu(self.up_proj(x))  # no kernel has this
        return self.down_proj(x * x)


@register_model("arcee", "ArceeForCausalLM")
class Arcee(CausalLM):
    @classmethod
    def read_config(cls, config):
        config.require("hidden_act", "relu2")
        return ModelConfig.read(config)

    def build_layer(self, index):
        attention = Attention(self.config, window=0, rope=self.config.rope)
        return DecoderLayer(self.config, attention, SquaredReluMLP(self.config))


@register_format("toy-int8")
class Int8:
    """Unsigned 8-bit codes, with a scale for each output."""

    names = ()

    def __init__(self, config):
        config.require("bits", 8)

    def scheme(self, module):
        return Plain() if module.is_plain else self

    def tensors(self, shard):
        return {
            f"{shard.name}.codes": StoredTensor((shard.outputs, shard.inputs), dtype=torch.uint8),
            f"{shard.name}.scales": StoredTensor((shard.outputs, 1)),
        }

    def form(self, shard):
        return Form("int8", group_size=0, scale_dtype=torch.float32)

    def load(self, checkpoint, shard):
        own = (as_slice(shard.own_outputs), as_slice(shard.own_inputs))
        codes = checkpoint.take(f"{shard.name}.codes", shard.outputs, shard.inputs, dtype=torch.uint8, own=own)
        scales = checkpoint.take(f"{shard.name}.scales", shard.outputs, 1, dtype=torch.float32, own=own[:1])
        return Quantized(self.form(shard), checkpoint.dtype, codes, scales)
