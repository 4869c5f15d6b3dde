"""What Qwen3-Next and Qwen3.5 share: three gated delta nets to each layer of gated attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from pdspec.core.config_reader import ConfigReader
from pdspec.core.delta_net_config import DeltaNetConfig
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import FULL_ATTENTION, ModelConfig
from pdspec.core.moe_config import MoeConfig
from pdspec.core.rope_config import read_partial_rope
from pdspec.layers.base import Network, StoredNames
from pdspec.layers.causal_lm import DecoderLayer
from pdspec.layers.delta_net import GatedDeltaNet
from pdspec.layers.gated_attention import GatedAttention
from pdspec.layers.moe import MoeStyle, SparseMoe
from pdspec.layers.moe_lm import MoeLM
from pdspec.layers.mtp_layout import MtpLayout

_LINEAR_ATTENTION = "linear_attention"
_NORM_OFFSET = 1.0  # every norm but the delta net's own multiplies by 1 + weight

QWEN_MTP = MtpLayout(
    prefix="mtp",
    embedding_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    projection="fc",
    final_norm="norm",
    decoder_layer="layers.0",
    norm_offset=_NORM_OFFSET,
    count_keys=("mtp_num_hidden_layers", "num_nextn_predict_layers"),
)


class HybridLM(MoeLM):
    """With experts or without."""

    interleaved: ClassVar[bool]  # see GatedDeltaNet
    style = MoeStyle(shared="shared_expert", shared_gate="shared_expert_gate")
    mtp = QWEN_MTP
    defaults: ClassVar[Mapping[str, Any]] = {
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "norm_topk_prob": True,
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, norm_offset=_NORM_OFFSET)

    @classmethod
    def read_hybrid(cls, config: ConfigReader, moe: MoeConfig | None) -> ModelConfig:
        config.require("hidden_act", "silu")
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "swish")
        config.require("mamba_ssm_dtype", "float32")
        config.require("mtp_use_dedicated_embeddings", False)
        attention_bias = config.flag("attention_bias")
        return ModelConfig.read(
            config,
            windows=[0] * config.size("num_hidden_layers"),
            rope=read_partial_rope(config),
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            qk_norm=True,
            attention_gate=True,
            delta_net=_read_delta_net(config),
            moe=moe,
        )

    def build_layer(self, index: int) -> nn.Module:
        config = self.config
        assert config.delta_net
        mlp = self.build_moe(index) if config.moe else None
        if index not in config.delta_net.layers:
            return DecoderLayer(config, GatedAttention(config, _NORM_OFFSET), mlp, norm_offset=_NORM_OFFSET)
        mixer = GatedDeltaNet(config, self.interleaved)
        return DecoderLayer(config, mixer, mlp, attention_name="linear_attn", norm_offset=_NORM_OFFSET)

    @classmethod
    def build_mtp_layer(cls, config: ModelConfig) -> DecoderLayer:
        mlp = SparseMoe(config, config.moe, cls.style) if config.moe else None
        return DecoderLayer(config, GatedAttention(config, _NORM_OFFSET), mlp, norm_offset=_NORM_OFFSET)

    @classmethod
    def adapt_layers(cls, network: Network, config: ModelConfig, checkpoint: StoredNames) -> None:
        if config.moe:
            super().adapt_layers(network, config, checkpoint)


def _read_delta_net(config: ConfigReader) -> DeltaNetConfig:
    layers = range(config.size("num_hidden_layers"))
    interval = config.size("full_attention_interval", 4)
    recurrent = [index for index in layers if (index + 1) % interval]
    if kinds := config.per_layer("layer_types", (_LINEAR_ATTENTION, FULL_ATTENTION)):
        recurrent = [index for index in layers if kinds[index] == _LINEAR_ATTENTION]
    if not 0 < len(recurrent) < len(layers):
        raise ConfigError(f"config.json: a hybrid model needs layers of both {_LINEAR_ATTENTION} and {FULL_ATTENTION}")
    return DeltaNetConfig(
        layers=tuple(recurrent),
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        conv_size=config.size("linear_conv_kernel_dim", 4),
    )
