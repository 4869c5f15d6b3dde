"""Typed reads from config.json. It notes which keys were read, so that an unknown one can be refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pdspec.core.errors import ConfigError

# Tools add all sorts of keys to config.json, so an unknown key is judged by the words in its name.
# A key about biases is let through, since a bias that is really there is refused as a tensor.
_ARITHMETIC = re.compile(
    r"rope|rotary|alibi|position|window|attention|attn|sink|causal|softcap|logit|scal(e|ing|ar)|multiplier|clip|clamp"
    r"|norm|activation|swiglu|residual|expert|lora_rank|(^|_)(act|mup|moe|qk|qkv|eps)(_|$)"
)
_NOT_ARITHMETIC = re.compile(
    r"drop|implementation|flash|init|loss|fp32|(attention|attn|qkv)_bias|token_id|token_index|^output_|^_"
)


class ConfigReader:
    def __init__(self, raw: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        """`defaults` are the family's own. They stand in for keys that are absent or null."""
        self.raw = raw
        self._defaults = defaults or {}
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        if self.raw.get(name) is not None:
            return self.raw[name]
        return self._defaults.get(name, default)

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise _invalid(name, f"an integer of at least {least}", value)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise _invalid(name, "a positive number", value)
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (False, True):
            raise _invalid(name, "true or false", value)
        return bool(value)

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise _invalid(name, "an object", value)
        return value

    def per_layer(self, name: str, choices: tuple[Any, ...]) -> list[Any] | None:
        """One of `choices` for each layer, if the key is there. A pruned model may list more layers than it has."""
        values = self.get(name)
        if values is None:
            return None
        layers = self.size("num_hidden_layers")
        if not isinstance(values, list) or len(values) < layers or any(value not in choices for value in values):
            raise _invalid(name, f"a list with one of {choices} for each of {layers} layers", values)
        return values[:layers]

    def require(self, name: str, supported: Any) -> None:
        """For an option of which we have one setting."""
        value = self.get(name, supported)
        if value != supported:
            raise ConfigError(f"config.json: {name} {value!r} is not supported, only {supported!r}")

    def ignore(self, *names: str) -> None:
        """For keys that have no effect on this family in transformers either."""
        self._read.update(names)

    def unread(self) -> list[str]:
        return [name for name, value in self.raw.items() if name not in self._read and value is not None]

    def finish(self) -> None:
        """Refuses a key that was not read, is switched on, and has a name that speaks of the arithmetic."""
        for name in self.unread():
            value = self.raw[name]
            if value and _ARITHMETIC.search(name) and not _NOT_ARITHMETIC.search(name):
                raise ConfigError(
                    f"config.json: {name} {value!r} is not supported for this architecture. "
                    "If it does not change the model's arithmetic, remove it"
                )


def _invalid(name: str, expected: str, value: Any) -> ConfigError:
    return ConfigError(f"config.json: {name} must be {expected}, not {value!r}")
