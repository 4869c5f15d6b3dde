"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and a shared one that has a gate of its own."""

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig, read_layer_types, read_windows
from pdspec.core.moe_config import MoeConfig, Routing
from pdspec.layers.moe import MoeStyle
from pdspec.layers.moe_lm import MoeLM
from pdspec.models.registry import register_model


@register_model("qwen2_moe", "Qwen2MoeForCausalLM")
class Qwen2Moe(MoeLM):
    style = MoeStyle(shared="shared_expert", shared_gate="shared_expert_gate")

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        moe = read_qwen_moe(config, shared_size=config.size("shared_expert_intermediate_size", least=0))
        return ModelConfig.read(config, _read_windows(config), qkv_bias=config.flag("qkv_bias", True), moe=moe)


def read_qwen_moe(config: ConfigReader, shared_size: int = 0) -> MoeConfig:
    routing = Routing(
        experts=config.size("num_experts", config.get("num_local_experts")),
        top_k=config.size("num_experts_per_tok"),
        normalize=config.flag("norm_topk_prob"),
    )
    listed = config.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(index) is not int for index in listed):
        raise ConfigError(f"config.json: mlp_only_layers must be a list of layer numbers, not {listed!r}")
    step = config.size("decoder_sparse_step", 1)
    layers = range(config.size("num_hidden_layers"))
    return MoeConfig(
        routing=routing,
        expert_size=config.size("moe_intermediate_size"),
        dense_layers=tuple(index for index in layers if index in listed or (index + 1) % step),
        shared_size=shared_size,
    )


def _read_windows(config: ConfigReader) -> list[int]:
    """With `use_sliding_window`, every other layer below `max_window_layers` slides, from the first."""
    layers = config.size("num_hidden_layers")
    sliding = read_layer_types(config)
    if not config.flag("use_sliding_window"):
        sliding = [False] * layers
    elif sliding is None:
        end = config.size("max_window_layers", 28, least=0)
        sliding = [index % 2 == 0 and index < end for index in range(layers)]
    return read_windows(config, sliding)
