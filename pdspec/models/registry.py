"""Finds the family of a config.json, and builds its model."""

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
    if family is None or not _ARCHITECTURES.issuperset(names):
        raise ConfigError(
            f"the architecture {', '.join(names) or 'unnamed'} (model_type {model_type}) is not supported; "
            f"these are: {', '.join(sorted(_ARCHITECTURES))}"
        )
    return family
