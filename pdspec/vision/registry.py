"""Finds the vision tower of a checkpoint."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pdspec.core.config import EngineConfig, ModelSource
from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.plugins import discover
from pdspec.loader import hub
from pdspec.vision.tower import WITHOUT_TOWER, Tower

_Tower = TypeVar("_Tower", bound=type[Tower])

_TOWERS: dict[str, type[Tower]] = {}  # by the model_type of the whole model
_FILES = ("preprocessor_config.json", "processor_config.json")
_CLASS_NAMES = ("image_processor_type", "processor_class")


def register_tower(*model_types: str) -> Callable[[_Tower], _Tower]:
    def register(tower: _Tower) -> _Tower:
        _TOWERS.update(dict.fromkeys(model_types, tower))
        return tower

    return register


def towers() -> Mapping[str, type[Tower]]:
    discover("pdspec.vision.towers")
    return _TOWERS


def find_tower(config: EngineConfig, raw: Mapping[str, Any]) -> Tower | None:
    """Not yet built. None for a worker that takes only text."""
    kind = towers().get(str(raw.get("model_type")))
    if kind is None or not config.images.enabled or not ConfigReader(raw).section("vision_config"):
        if config.images.processing:
            raise ConfigError("--mm-process-config is given, but this worker takes no images")
        return None
    given = json.loads(config.images.processing or "{}")
    for name in given.keys() - kind.adjustable:
        raise ConfigError(f"--mm-process-config: this model has no {name}, only {' and '.join(kind.adjustable)}")
    return kind(raw, _read_processing(config.model) | given)


def _read_processing(source: ModelSource) -> dict[str, Any]:
    """transformers 5 saves these settings inside the processor's file. Earlier versions gave them their own."""
    folder = hub.fetch(source, _FILES)
    own, processor = (hub.read_json(folder / name, required=False) for name in _FILES)
    settings = ConfigReader(processor).section("image_processor") or own
    if not settings and not source.dummy:
        raise ConfigError(f"{source.path} has a vision tower, but no {_FILES[0]}. {WITHOUT_TOWER}")
    return {key: value for key, value in settings.items() if key not in _CLASS_NAMES and value is not None}
