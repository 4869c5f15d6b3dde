"""The configs of some large mixtures of experts, hybrids and vision models. They are REBUILT, not the published files.

The sizes are in their makers' repositories on GitHub:

- DeepSeek-V3: config_671B.json and README_WEIGHTS.md, in deepseek-ai/DeepSeek-V3.
- gpt-oss-120b: ModelConfig in gpt_oss/torch/model.py, in openai/gpt-oss.
- Qwen3-235B-A22B: examples/qwen3/run_mcore_qwen3.sh, in alibaba/Pai-Megatron-Patch.

The formats and the other keys agree with the copies of each config.json in ai-dynamo/aiconfigurator at 095f58a.
The configs here leave out `transformers_version`, and the norms on the skip list of Qwen's FP8 release.

Qwen3-Next-80B-A3B agrees with the copy there at 87fe4b0. Qwen3.5-0.8B agrees with copies of its config.json that
several other projects quote, less its vision tower. So do Qwen2.5-VL-3B and Qwen3-VL-30B-A3B, with theirs.
"""

import json
from pathlib import Path
from typing import Any

from pdspec.core.config import ModelSource

_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}

DEEPSEEK_V3: dict[str, Any] = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "torch_dtype": "bfloat16",
    "quantization_config": _BLOCK_FP8,
    "vocab_size": 129280,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    # Attention
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "attention_bias": False,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    # Experts
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    # Of no effect on serving
    "attention_dropout": 0.0,
    "ep_size": 1,
    "initializer_range": 0.02,
    "use_cache": True,
}

QWEN3_235B: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "tie_word_embeddings": False,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 94,
    # Attention
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "attention_bias": False,
    "use_sliding_window": False,
    "sliding_window": None,
    "max_window_layers": 94,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rope_scaling": None,
    # Experts
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    # Of no effect on serving
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
    "use_cache": True,
}

_QWEN3_PLAIN_MODULES = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(94))]
QWEN3_235B_FP8 = QWEN3_235B | {"quantization_config": _BLOCK_FP8 | {"modules_to_not_convert": _QWEN3_PLAIN_MODULES}}

# It names no dtype.
GPT_OSS_120B: dict[str, Any] = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
    "vocab_size": 201088,
    "eos_token_id": 200002,
    "pad_token_id": 199999,
    "tie_word_embeddings": False,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 36,
    # Attention
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "sliding_window": 128,
    "initial_context_length": 4096,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    # Experts
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    # Of no effect on serving
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.9,
    "use_cache": True,
}

_DELTA_NETS = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
}

QWEN3_NEXT_80B: dict[str, Any] = {
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 48,
    **_DELTA_NETS,
    "linear_num_value_heads": 32,
    # Attention
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "use_sliding_window": False,
    "max_position_embeddings": 262144,
    "partial_rotary_factor": 0.25,
    "rope_theta": 10000000,
    "rope_scaling": None,
    # Experts
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    # Of no effect on serving
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
    "use_cache": True,
}

QWEN35_SMALL: dict[str, Any] = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "image_token_id": 248056,
    "tie_word_embeddings": True,
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "tie_word_embeddings": True,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 24,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 6,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        **_DELTA_NETS,
        "linear_num_value_heads": 16,
        "mamba_ssm_dtype": "float32",
        # Attention
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "attention_bias": False,
        "attn_output_gate": True,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        # Of no effect on serving
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "use_cache": True,
    },
}

MODELS = {
    "DeepSeek-V3": DEEPSEEK_V3,
    "Qwen3-235B-A22B": QWEN3_235B,
    "Qwen3-235B-A22B-FP8": QWEN3_235B_FP8,
    "gpt-oss-120b": GPT_OSS_120B,
    "Qwen3-Next-80B-A3B": QWEN3_NEXT_80B,
}


def with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Only the first layers."""
    shortened = config | {"num_hidden_layers": layers}
    if "layer_types" in config:
        shortened["layer_types"] = config["layer_types"][:layers]
    return shortened


QWEN25_VL: dict[str, Any] = {
    "model_type": "qwen2_5_vl",
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "image_token_id": 151655,
    "tie_word_embeddings": True,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "sliding_window": 32768,
    "use_sliding_window": False,
    "max_window_layers": 70,
    "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048},
}

QWEN3_VL_MOE: dict[str, Any] = {
    "model_type": "qwen3_vl_moe",
    "architectures": ["Qwen3VLMoeForConditionalGeneration"],
    "image_token_id": 151655,
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_vl_moe_text",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_theta": 5000000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {
        "model_type": "qwen3_vl_moe",
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [8, 16, 24],
    },
}


def write_config(folder: Path, config: dict[str, Any]) -> ModelSource:
    """A model with made-up weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSource(str(folder), dummy=True)
