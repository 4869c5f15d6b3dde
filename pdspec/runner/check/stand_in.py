"""A small made-up model, so that the launch check can run where there is no checkpoint."""

import json
from pathlib import Path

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

# Its heads have the size and the grouping of Llama-3.1-8B's.
_LAYER = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 8000,
    "max_position_embeddings": 8192,
}
_TARGET = _LAYER | {"num_hidden_layers": 3}
_HEAD = _LAYER | {"num_hidden_layers": 1, "draft_vocab_size": 2000, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}


def stand_in_config(folder: Path, device: str, threads: int) -> EngineConfig:
    """Writes the configs of a Llama and an EAGLE-3 head to `folder`. Between them they use every kernel."""
    draft = DraftConfig("EAGLE3", _write(folder / "head", _HEAD), TreeShape(steps=3, topk=4, nodes=16))
    return EngineConfig(
        _write(folder / "target", _TARGET),
        threads=threads,
        device=DeviceConfig(device, graph_sizes=(1, 4) if device == "cuda" else ()),
        speculation=SpeculationConfig(draft, adaptive=False),
        scheduler=SchedulerConfig(max_running=32),
        memory=MemoryConfig(max_tokens=1024),
    )


def _write(folder: Path, config: dict[str, object]) -> ModelSource:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return ModelSource(str(folder), dummy=True)
