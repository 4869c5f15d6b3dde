"""Writes a head in the SpecForge layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from pdspec.spec.drafters.eagle.config import LAYER_IDS
from pdspec.training.head import TrainableHead


def export_head(head: TrainableHead, ids: Tensor, aux_layers: tuple[int, ...], dtype: str, folder: Path) -> None:
    config = head.config
    tensors = {name: tensor.to("cpu", getattr(torch, dtype)).contiguous() for name, tensor in head.tensors().items()}
    tensors["d2t"] = ids - torch.arange(len(ids))
    tensors["t2d"] = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    settings = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": config.hidden_size,
        "target_hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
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
        # vLLM reads the first, as the layers that the hidden states enter.
        # SGLang reads the second, as those that they leave.
        LAYER_IDS: list(aux_layers),
        "eagle_config": {LAYER_IDS: [aux_layer - 1 for aux_layer in aux_layers], "use_aux_hidden_state": True},
    }
    # safetensors.save_file would give the file mode 600, whatever the umask.
    (folder / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
