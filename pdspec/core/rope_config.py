"""The settings of rotary position embeddings, in both of config.json's spellings."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError

_REQUIRED_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor",),
}


@dataclass(frozen=True, slots=True)
class RopeConfig:
    kind: str
    theta: float
    factor: float = 1.0
    original_length: int = 0
    # Wavelengths that fit fewer than `slow_turns` times into the original length are stretched by `factor`.
    # Those that fit more than `fast_turns` times are kept, and those between are blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    attention_factor: float = 1.0  # multiplies queries and keys
    truncate: bool = True  # whether YaRN's blend starts and ends on whole pairs
    rotated_share: float = 1.0  # of each head, from its start

    IDENTITY: ClassVar[tuple[str, ...]] = (
        "kind",
        "theta",
        "factor",
        "original_length",
        "slow_turns",
        "fast_turns",
        "attention_factor",
        "truncate",
        "rotated_share",
    )

    def rotated(self, head_dim: int) -> int:
        return int(head_dim * self.rotated_share)


def read_rope(config: ConfigReader) -> RopeConfig:
    return parse_rope(*rope_section(config), config)


def read_partial_rope(config: ConfigReader, unused: Collection[str] = ()) -> RopeConfig:
    """For a family that honours `partial_rotary_factor`. The `unused` options have no effect on it."""
    name = "partial_rotary_factor"
    section, theta = rope_section(config)
    share = ConfigReader(section).number(name, config.get(name, 1))
    if share > 1:
        raise ConfigError(f"config.json: {name} must be at most 1, not {share!r}")
    rope = _parse(section | {name: 1} | dict.fromkeys(unused), theta, config)
    return dataclasses.replace(rope, rotated_share=share)


def rope_section(config: ConfigReader) -> tuple[dict[str, Any], float]:
    """The settings, and the theta that applies if they have none.

    transformers 5 writes `rope_parameters`. Earlier versions wrote `rope_theta` and `rope_scaling`.
    """
    parameters = config.section("rope_parameters")
    scaling = config.section("rope_scaling")
    theta = config.get("rope_theta", 10000)
    if not config.raw.get("rope_theta"):
        theta = parameters.get("rope_theta") or theta
    return scaling or parameters, theta


def parse_rope(section: Mapping[str, Any], theta: float, config: ConfigReader) -> RopeConfig:
    """`theta` applies unless the section has its own."""
    config.require("partial_rotary_factor", 1)
    return _parse(section, theta, config)


def _parse(section: Mapping[str, Any], theta: float, config: ConfigReader) -> RopeConfig:
    rope = ConfigReader(section, {"rope_theta": theta})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _REQUIRED_KEYS:
        raise ConfigError(f"the RoPE scaling {kind!r} is not supported; these are: {', '.join(_REQUIRED_KEYS)}")
    for name in _REQUIRED_KEYS[kind]:
        if rope.get(name) is None:
            raise ConfigError(f"config.json: the RoPE scaling {kind!r} needs {name}")
    rope.require("partial_rotary_factor", 1)

    found = _parse_kind(kind, rope, config.size("max_position_embeddings", 2048))
    rope.ignore("factor", "original_max_position_embeddings")  # often left in when the scaling is switched off
    for name in rope.unread():
        raise ConfigError(f"config.json: the RoPE option {name} {section[name]!r} is not supported with {kind!r}")
    return found


def _parse_kind(kind: str, rope: ConfigReader, positions: int) -> RopeConfig:
    theta = rope.number("rope_theta")
    if kind == "default":
        return RopeConfig(kind, theta)

    factor = rope.number("factor")
    if kind == "linear":
        return RopeConfig(kind, theta, factor)

    original_length = rope.size("original_max_position_embeddings", positions)
    if kind == "llama3":
        return RopeConfig(
            kind,
            theta,
            factor,
            original_length,
            slow_turns=rope.number("low_freq_factor"),
            fast_turns=rope.number("high_freq_factor"),
        )

    rope.require("extrapolation_factor", 1)
    rope.ignore("finetuned")  # only dynamic YaRN reads it
    attention_factor = rope.number("attention_factor", 0.1 * math.log(max(factor, 1)) + 1)
    return RopeConfig(
        kind,
        theta,
        factor,
        original_length,
        slow_turns=rope.number("beta_slow", 1),
        fast_turns=rope.number("beta_fast", 32),
        # vLLM and SGLang multiply `attn_factor` in, as YaRN's authors do. transformers does not read it.
        attention_factor=attention_factor * rope.number("attn_factor", 1),
        truncate=rope.flag("truncate", True),
    )
