"""DeepSeek-V2 and V3, and Kimi K2: latent attention, a few dense layers, and then routed and shared experts."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import LatentConfig, ModelConfig
from pdspec.core.moe_config import MoeConfig, Routing
from pdspec.core.rope_config import RopeConfig, parse_rope, rope_section
from pdspec.layers.moe_lm import MoeLM
from pdspec.layers.mtp_layout import MtpLayout
from pdspec.models.registry import register_model

DEEPSEEK_MTP = MtpLayout(
    prefix="model.layers.{layers}",
    embedding_norm="enorm",
    hidden_norm="hnorm",
    projection="eh_proj",
    final_norm="shared_head.norm",
    copies=("embed_tokens", "shared_head.head"),
)


@register_model("deepseek_v2", "DeepseekV2ForCausalLM")
class DeepseekV2(MoeLM):
    """Its router takes a softmax, and leaves the chosen weights as they are."""

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("scoring_func", "softmax")
        config.require("norm_topk_prob", False)
        config.require("mlp_bias", False)
        method = config.get("topk_method", "greedy")
        if method not in ("greedy", "group_limited_greedy"):
            raise ConfigError(
                f"config.json: topk_method {method!r} is not supported, only 'greedy' and 'group_limited_greedy'"
            )
        is_grouped = method == "group_limited_greedy"
        routing = Routing(
            experts=config.size("n_routed_experts"),
            top_k=config.size("num_experts_per_tok"),
            normalize=False,
            scale=config.number("routed_scaling_factor", 1),
            groups=config.size("n_group") if is_grouped else 1,
            top_groups=config.size("topk_group") if is_grouped else 1,
        )
        return _read(config, read_deepseek_moe(config, routing), rope_interleaved=True)


@register_model("kimi_k2", "DeepseekV3ForCausalLM")
@register_model("deepseek_v3", "DeepseekV3ForCausalLM")
class DeepseekV3(MoeLM):
    mtp = DEEPSEEK_MTP
    defaults: ClassVar[Mapping[str, Any]] = {
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
    }

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        moe = read_deepseek_moe(config, read_sigmoid_routing(config))
        return _read(config, moe, rope_interleaved=config.flag("rope_interleave", True))


def read_sigmoid_routing(config: ConfigReader) -> Routing:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    return Routing(
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        scoring="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
        groups=config.size("n_group", 1),
        top_groups=config.size("topk_group", 1),
    )


def read_deepseek_moe(config: ConfigReader, routing: Routing) -> MoeConfig:
    config.require("moe_layer_freq", 1)
    expert_size = config.size("moe_intermediate_size")
    dense_layers = min(config.size("first_k_dense_replace", 0, least=0), config.size("num_hidden_layers"))
    return MoeConfig(
        routing=routing,
        expert_size=expert_size,
        dense_layers=tuple(range(dense_layers)),
        shared_size=expert_size * config.size("n_shared_experts", 0, least=0),
    )


def _read(config: ConfigReader, moe: MoeConfig, rope_interleaved: bool) -> ModelConfig:
    config.require("hidden_act", "silu")
    config.ignore("qk_head_dim")  # the sum of the two below
    latent = LatentConfig(
        q_rank=config.size("q_lora_rank", 0, least=0),
        kv_rank=config.size("kv_lora_rank"),
        nope_dim=config.size("qk_nope_head_dim"),
        rope_dim=config.size("qk_rope_head_dim"),
        value_dim=config.size("v_head_dim"),
        rope_interleaved=rope_interleaved,
    )
    rope, score_factor = _read_rope(config)
    attention_bias = config.flag("attention_bias")
    return ModelConfig.read(
        config,
        rope=rope,
        latent=latent,
        attention_scale=score_factor * (latent.nope_dim + latent.rope_dim) ** -0.5,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        moe=moe,
    )


def _read_rope(config: ConfigReader) -> tuple[RopeConfig, float]:
    """Also a factor of all scores. YaRN's own factor reaches only the rotated part of a head, so it is split in two."""
    section, theta = rope_section(config)
    options = ConfigReader(section)
    if options.get("rope_type", options.get("type")) != "yarn" or not options.get("mscale_all_dim"):
        return parse_rope(section, theta, config), 1.0

    def magnitude(name: str) -> float:
        return 0.1 * options.number(name, 1) * math.log(max(options.number("factor"), 1)) + 1

    rest = {name: value for name, value in section.items() if name not in ("mscale", "mscale_all_dim")}
    rest["attention_factor"] = options.get("attention_factor", magnitude("mscale") / magnitude("mscale_all_dim"))
    return parse_rope(rest, theta, config), magnitude("mscale_all_dim") ** 2
