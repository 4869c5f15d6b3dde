"""Writes a head in the SpecForge layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from pdspec.spec.drafters.eagle.config import LAYER_IDS
from pdspec.training.head import TrainableHead


def export_head(head: TrainableHead, ids: Tensor, taps: tuple[int, ...], dtype: str, folder: Path) -> None:
    config = head.config
    tensors = {name: tensor.to("cpu", getattr(torch, dtype)).contiguous() for name, tensor in head.tensors().items()}
    tensors["d2t"] = ids - torch.arange(len(ids))
    tensors["t2d"] = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    settings = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": config.width,
        "target_hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.eps,
        "rope_theta": config.rope.theta,
        "max_position_embeddings": config.max_positions,
        "vocab_size": config.vocab_size,
        "draft_vocab_size": len(ids),
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
        # vLLM reads the first, as the layers that the features enter; SGLang the second, as those that they leave.
        LAYER_IDS: list(taps),
        "eagle_config": {LAYER_IDS: [tap - 1 for tap in taps], "use_aux_hidden_state": True},
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
