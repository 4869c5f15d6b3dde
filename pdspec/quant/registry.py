"""Chooses a checkpoint's weight format, by the `quant_method` in its config."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.plugins import discover
from pdspec.quant.interface import WeightFormat
from pdspec.quant.unquantized import Unquantized

_Factory = Callable[[ConfigReader], WeightFormat]
_F = TypeVar("_F", bound=_Factory)

_FORMATS: dict[str, _Factory] = {}


def register_format(quant_method: str) -> Callable[[_F], _F]:
    """For a class whose constructor reads `quantization_config`."""

    def register(factory: _F) -> _F:
        _FORMATS[quant_method] = factory
        return factory

    return register


def formats() -> Mapping[str, _Factory]:
    discover("pdspec.quant")
    return _FORMATS


def read_format(raw: Mapping[str, Any]) -> WeightFormat:
    settings = ConfigReader(raw).section("quantization_config")
    if not settings:
        return Unquantized()
    method = str(settings.get("quant_method"))
    if method not in formats():
        raise ConfigError(
            f"quantization_config (quant_method {method}) is not supported; use a 16-bit or 32-bit checkpoint"
        )
    return formats()[method](ConfigReader(settings))
