"""Turns the YAML file behind --config into flags."""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml

from pdspec.core.errors import ConfigError
from pdspec.launch.parser import Parser


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text for their flags to parse, so a key of 007 or a revision of 1e10 survives."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value).replace("_", "-") for key, _ in node.value]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "null", "~")


def expand_config(parser: Parser, argv: list[str], problems: list[str]) -> list[str]:
    """`argv` with the file's flags in place of --config; its own flags win. Adds to `problems`."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?", const="")
    found, argv = finder.parse_known_args(argv)
    if found.config is None:
        return argv
    given = {word.partition("=")[0] for word in argv}
    given_actions = set(map(parser.action_of, given)) - {None}
    flags = []
    for key, value in _read(Path(found.config)).items():
        flag = "--" + key.lstrip("-").replace("_", "-")
        action = parser.action_of(flag)
        is_null = isinstance(value, str) and value.lower() in _NULLS
        if flag in ("--config", "--help"):
            problems.append(f"{found.config}: {key} is only for the command line")
        elif not action and not parser.is_sglang_flag(flag):
            problems.append(f"{found.config}: {key} is not a flag of {parser.prog}{parser.suggestion(flag)}")
        elif flag not in given and action not in given_actions and not is_null:
            flags += as_words(flag, action, _typed(value) if isinstance(value, dict) else value)
    return flags + argv


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)  # given bytes, it finds the encoding from the BOM
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read --config {path}: {error}") from error
    if content and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold lines of the form 'flag: value'")
    return content or {}


def _typed(value: Any) -> Any:
    """A mapping becomes JSON, where numbers, booleans and null must not stay text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    try:
        return json.loads(value.lower())
    except ValueError:
        return value


def as_words(flag: str, action: argparse.Action | None, value: Any) -> list[str]:
    """`action` is None for a flag that only SGLang has. Its value then shows whether it is a switch."""
    is_switch = action.nargs == 0 if action else str(value).lower() in _BOOLEANS
    if is_switch:
        return _switch_words(flag, action, value)
    if action and action.nargs in ("+", "*"):
        if isinstance(value, list | tuple):
            return [flag, *map(str, value)]
        if str(value).startswith("["):  # a JSON list
            return [flag, value]
        return [flag, *str(value).split()]
    if isinstance(value, list):
        value = ",".join(map(str, value))
    elif isinstance(value, dict):
        value = json.dumps(value)
    return [f"{flag}={value}"]


def _switch_words(flag: str, action: argparse.Action | None, value: Any) -> list[str]:
    on = _BOOLEANS.get(str(value).lower())
    if on is None:
        raise ConfigError(f"--config: {flag[2:]} must be true or false, not {value!r}")
    if on:
        return [flag]
    if isinstance(action, argparse.BooleanOptionalAction):  # --x and --no-x: false means the other
        return [other for other in action.option_strings if other != flag]
    return []
