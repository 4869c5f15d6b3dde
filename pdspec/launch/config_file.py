"""Turns the YAML file behind --config into flags."""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml

from pdspec.core.errors import ConfigError


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text for their flags to parse, so a key of 007 or a revision of 1e10 survives."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value).replace("_", "-") for key, _ in node.value]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "null", "~")


def expand_config(parser: argparse.ArgumentParser, argv: list[str], problems: list[str]) -> list[str]:
    """`argv` with the file's flags in place of --config; its own flags win. Adds to `problems`."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?", const="")
    found, argv = finder.parse_known_args(argv)
    if found.config is None:
        return argv
    actions = parser._option_string_actions
    given = {actions.get(word.partition("=")[0]) for word in argv}
    flags = []
    for key, value in _read(Path(found.config)).items():
        flag = "--" + key.lstrip("-").replace("_", "-")
        is_null = isinstance(value, str) and value.lower() in _NULLS
        if flag not in actions or flag in ("--config", "--help"):
            problems.append(f"{found.config}: {key} is not a flag of {parser.prog}")
        elif actions[flag] not in given and not is_null:
            flags += _as_words(flag, actions[flag], value)
    return flags + argv


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader)  # given bytes, it finds the encoding from the BOM
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read --config {path}: {error}") from error
    if content and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold lines of the form 'flag: value'")
    return content or {}


def _as_words(flag: str, action: argparse.Action, value: Any) -> list[str]:
    if action.nargs == 0:
        return _switch_words(flag, action, value)
    if action.nargs == "+":
        if isinstance(value, list):
            return [flag, *map(str, value)]
        return [flag, *str(value).split()]
    if isinstance(value, list):
        value = ",".join(map(str, value))
    elif isinstance(value, dict):
        value = json.dumps(value)
    return [f"{flag}={value}"]


def _switch_words(flag: str, action: argparse.Action, value: Any) -> list[str]:
    on = _BOOLEANS.get(str(value).lower())
    if on is None:
        raise ConfigError(f"--config: {flag[2:]} must be true or false, not {value!r}")
    if on:
        return [flag]
    if isinstance(action, argparse.BooleanOptionalAction):  # --x and --no-x: false means the other
        return [other for other in action.option_strings if other != flag]
    return []
