"""Writes a trained draft's files."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from pdspec.core.model_config import ModelConfig


def layer_settings(config: ModelConfig) -> dict[str, Any]:
    """The part of config.json that every draft takes from its target."""
    return {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.eps,
        "rope_theta": config.rope.theta,
        "max_position_embeddings": config.max_positions,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": False,
    }


def write_draft(folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor], dtype: str) -> None:
    def stored(tensor: Tensor) -> Tensor:
        kind = getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype
        return tensor.to("cpu", kind, copy=True).contiguous()  # a copy, as a tied pair may not share memory in a file

    contents = save({name: stored(tensor) for name, tensor in tensors.items()}, metadata={"format": "pt"})
    # safetensors.save_file would give the file mode 600, whatever the umask.
    (folder / "model.safetensors").write_bytes(contents)
    (folder / "config.json").write_text(json.dumps(settings | {"torch_dtype": dtype}, indent=2) + "\n")
