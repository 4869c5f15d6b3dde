"""Llama-3.1-8B and an EAGLE-3 head for it, with made-up weights."""

import json
from pathlib import Path
from typing import Any

from pdspec.core.config import (
    DeviceConfig,
    DraftConfig,
    EngineConfig,
    MemoryConfig,
    ModelSource,
    SchedulerConfig,
    SpeculationConfig,
    TreeShape,
)

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "num_hidden_layers": 32,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "rms_norm_eps": 1e-5,
}


def llama_8b(
    folder: Path,
    graph_sizes: tuple[int, ...],
    tokens: int,
    layers: int = 32,
    **sizes: int,
) -> EngineConfig:
    """Writes the two configs to `folder`."""
    sources = []
    for name, own in (
        ("target", {"num_hidden_layers": layers}),
        ("head", {"num_hidden_layers": 1, "draft_vocab_size": 32000}),
    ):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(LLAMA_8B | own | sizes))
        sources.append(ModelSource(str(folder / name), dummy=True))
    target, head = sources
    draft = DraftConfig("EAGLE3", head, TreeShape(3, 4, 16))
    return EngineConfig(
        target,
        context_length=8192,
        device=DeviceConfig(graph_sizes=graph_sizes),
        speculation=SpeculationConfig(draft, adaptive=False),
        scheduler=SchedulerConfig(chunk_size=8192),
        memory=MemoryConfig(max_tokens=tokens),
    )
