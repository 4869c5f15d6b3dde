"""Chooses a checkpoint's weight format, by the `quant_method` in its config."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.identity import identify
from pdspec.core.plugins import discover
from pdspec.quant.interface import WeightFormat
from pdspec.quant.unquantized import VERSION, Unquantized

_Factory = Callable[[ConfigReader], WeightFormat]
_F = TypeVar("_F", bound=_Factory)

_FORMATS: dict[str, _Factory] = {}
_REMEDY = "Use a checkpoint in a supported scheme, or the 16-bit one with --quantization int8, int4 or fp8"


def register_format(quant_method: str) -> Callable[[_F], _F]:
    """For a class whose constructor reads `quantization_config`."""

    def register(factory: _F) -> _F:
        _FORMATS[quant_method] = factory
        return factory

    return register


def formats() -> Mapping[str, _Factory]:
    discover("pdspec.quant")
    return _FORMATS


def read_format(raw: Mapping[str, Any], requested: str | None = None, flag: str = "--quantization") -> WeightFormat:
    """`requested` is the value of `flag`."""
    settings = settings_of(raw)
    if not settings:
        if requested and requested not in Unquantized.names:
            raise ConfigError(
                f"{flag} {requested} names a checkpoint's format, and this checkpoint is not quantised; "
                f"to quantise it as it loads, give one of {', '.join(Unquantized.names)}"
            )
        return Unquantized(requested)

    method = _method(settings)
    if method not in formats():
        raise unsupported(f"quantization_config (quant_method {method})", f"one of {', '.join(sorted(formats()))}")
    weight_format = formats()[method](ConfigReader(settings))
    if requested and requested not in weight_format.names:
        raise ConfigError(f"{flag} is {requested}, but the checkpoint is already quantised, as {method}; leave it out")
    return weight_format


def format_identity(raw: Mapping[str, Any], requested: str | None) -> str:
    """Equal for two workers that make the same matrices from the same tensors. Empty if nothing is quantised."""
    if settings := settings_of(raw):
        return f"{_method(settings)} {identify(json.dumps(settings, sort_keys=True))}"
    return f"{requested} v{VERSION}" if requested else ""


def unsupported(what: str, supported: str) -> ConfigError:
    return ConfigError(f"{what} is not supported, only {supported}. {_REMEDY}")


def settings_of(raw: Mapping[str, Any]) -> dict[str, Any]:
    config = ConfigReader(raw)
    return config.section("quantization_config") or config.section("compression_config")  # the second is an old name


def _method(settings: Mapping[str, Any]) -> str:
    if "quant_method" not in settings and "quant_algo" in settings:
        return "modelopt"
    return str(settings.get("quant_method")).lower()
