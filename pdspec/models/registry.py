"""Finds the family of a config.json, and builds its model."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig
from pdspec.core.plugins import discover
from pdspec.layers.causal_lm import CausalLM
from pdspec.loader.modules import without_weights
from pdspec.quant.registry import read_format

_Family = TypeVar("_Family", bound=type[CausalLM])

_FAMILIES: dict[str, type[CausalLM]] = {}  # by model_type
_ARCHITECTURES: set[str] = set()
# In the keys or the layer types of a config.json.
_RECURRENT = re.compile(r"mamba|ssm_|rwkv|lstm|lru_|recurrent|linear_att|linear_conv|conv_L_cache|'conv'")


def register_model(model_type: str, architecture: str) -> Callable[[_Family], _Family]:
    def register(family: _Family) -> _Family:
        _FAMILIES[model_type] = family
        _ARCHITECTURES.add(architecture)
        return family

    return register


def families() -> Mapping[str, type[CausalLM]]:
    discover("pdspec.models")
    return _FAMILIES


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Refuses a config that we would compute wrongly."""
    family = _find_family(raw)
    read_format(raw)
    reader = ConfigReader(family.text_config(raw), family.defaults)
    config = family.read_config(reader)
    reader.finish()
    return config


def build_model(config: ModelConfig) -> CausalLM:
    """With no weights yet. See loader/modules.py."""
    with without_weights():
        return families()[config.model_type](config)


def _find_family(raw: Mapping[str, Any]) -> type[CausalLM]:
    model_type = str(raw.get("model_type"))
    if raw.get("index_topk"):
        raise ConfigError(
            f"this {model_type} model has a sparse indexer (index_topk in config.json), and pdspec has no sparse "
            "attention; DeepSeek-V3.1 and GLM-4.5 need none"
        )
    family = families().get(model_type)
    architectures = raw.get("architectures") or []
    if not isinstance(architectures, list):
        raise ConfigError(f"config.json: architectures must be a list, not {architectures!r}")
    names = [str(name) for name in architectures]
    if family is None and _is_recurrent(raw):
        raise ConfigError(
            f"{', '.join(names) or 'this model'} (model_type {model_type}) has recurrent layers of a kind that is not "
            "supported; the hybrid models that are supported are Qwen3-Next and Qwen3.5"
        )
    if family is None or not _ARCHITECTURES.issuperset(names):
        raise ConfigError(
            f"the architecture {', '.join(names) or 'unnamed'} (model_type {model_type}) is not supported; "
            f"these are: {', '.join(sorted(_ARCHITECTURES))}"
        )
    return family


def _is_recurrent(raw: Mapping[str, Any]) -> bool:
    text = {**raw, **ConfigReader(raw).section("text_config")}
    words = [*text, text.get("model_type"), text.get("layer_types"), text.get("layers_block_type")]
    return any(_RECURRENT.search(str(word)) for word in words)
