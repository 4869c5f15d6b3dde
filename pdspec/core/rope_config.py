"""The settings of rotary position embeddings, in both of config.json's spellings."""

import dataclasses
import math
from collections.abc import Mapping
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
    # M-RoPE: how many pairs turn with time, height and width. Text has the same position on all three.
    mrope_section: tuple[int, ...] = ()
    mrope_interleaved: bool = False  # whether the axes take turns, rather than each having a run of pairs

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
        "mrope_section",
        "mrope_interleaved",
    )

    def rotated(self, head_dim: int) -> int:
        return int(head_dim * self.rotated_share)

    def axes(self, head_dim: int) -> list[int]:
        """Under M-RoPE, the axis of each pair."""
        pairs = self.rotated(head_dim) // 2
        if self.mrope_interleaved:  # once an axis has had all its turns, time takes them
            return [pair % 3 if pair // 3 < self.mrope_section[pair % 3] else 0 for pair in range(pairs)]
        if sum(self.mrope_section) != pairs:
            raise ConfigError(f"config.json: mrope_section {list(self.mrope_section)} must add up to {pairs} pairs")
        return [axis for axis, count in enumerate(self.mrope_section) for _ in range(count)]


def with_mrope(raw: Mapping[str, Any], section: tuple[int, ...], interleaved: bool) -> dict[str, Any]:
    """A config.json that spells out its family's default `section`. Whether the axes take turns is the family's too."""
    name = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = ConfigReader(raw).section(name)
    ConfigReader(given).require("mrope_interleaved", interleaved)
    return {**raw, name: {"mrope_section": list(section), **given, "mrope_interleaved": interleaved}}


def without_mrope(raw: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint with no tower. Text is at one position on every axis, so its M-RoPE is plain RoPE."""
    plain = dict(raw)
    for name in ("rope_scaling", "rope_parameters"):
        if given := ConfigReader(raw).section(name):
            plain[name] = {key: value for key, value in given.items() if not key.startswith("mrope_")}
    return plain


def read_rope(config: ConfigReader) -> RopeConfig:
    return parse_rope(*rope_section(config), config)


def read_partial_rope(config: ConfigReader) -> RopeConfig:
    """For a family that honours `partial_rotary_factor`."""
    name = "partial_rotary_factor"
    section, theta = rope_section(config)
    share = ConfigReader(section).number(name, config.get(name, 1))
    if share > 1:
        raise ConfigError(f"config.json: {name} must be at most 1, not {share!r}")
    rope = _parse(section | {name: 1}, theta, config)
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
    if kind == "mrope":  # Qwen2.5-VL's name for M-RoPE with no scaling
        kind = "default"
    if not isinstance(kind, str) or kind not in _REQUIRED_KEYS:
        raise ConfigError(f"the RoPE scaling {kind!r} is not supported; these are: {', '.join(_REQUIRED_KEYS)}")
    for name in _REQUIRED_KEYS[kind]:
        if rope.get(name) is None:
            raise ConfigError(f"config.json: the RoPE scaling {kind!r} needs {name}")
    rope.require("partial_rotary_factor", 1)

    found = _parse_kind(kind, rope, config.size("max_position_embeddings", 2048))
    found = _parse_mrope(rope, found)
    rope.ignore("factor", "original_max_position_embeddings")  # often left in when the scaling is switched off
    for name in rope.unread():
        raise ConfigError(f"config.json: the RoPE option {name} {section[name]!r} is not supported with {kind!r}")
    return found


def _parse_mrope(rope: ConfigReader, found: RopeConfig) -> RopeConfig:
    section = rope.get("mrope_section")
    if section is None:
        return found
    if not isinstance(section, list) or len(section) != 3 or any(type(n) is not int or n < 0 for n in section):
        raise ConfigError(f"config.json: mrope_section must be three numbers of pairs, not {section!r}")
    return dataclasses.replace(found, mrope_section=tuple(section), mrope_interleaved=rope.flag("mrope_interleaved"))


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
