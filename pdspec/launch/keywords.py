"""Makes the keywords of `pdspec.Engine` into flags, and those of its methods into request bodies."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, TypeVar

import pybase64
from PIL import Image
from pydantic import AliasChoices

from pdspec.api.fields import Body
from pdspec.api.parsing import validate
from pdspec.core.errors import ConfigError, RequestError
from pdspec.core.pictures import encode_picture
from pdspec.launch.config_file import as_words, expand_config
from pdspec.launch.flag_groups import PLANNING_FLAGS
from pdspec.launch.flags import serve_parser
from pdspec.launch.parser import Parser, by_flag, split_flag

Parsed = TypeVar("Parsed", bound=Body)

_SERVER_GROUPS = ("server", "role", "transfer")
_COMMAND_FLAGS = ("--help", "--dry-run", *PLANNING_FLAGS)


def parse_flags(keywords: dict[str, Any]) -> tuple[list[str], Namespace]:
    """The flags of `pdspec serve` that the keywords stand for, as words and parsed. None means the default."""
    parser = serve_parser()
    argv = []
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        if value is not None:
            # A flag that the parser does not know is passed on even when false, so that a typing mistake shows.
            action = parser.action_of(flag)
            known = action or parser.is_sglang_flag(flag)
            argv += as_words(flag, action, value) if known else [f"{flag}={value}"]
    problems: list[str] = []
    argv = expand_config(parser, argv, problems)
    flags = [split_flag(words)[0] for words in by_flag(argv)]
    problems += [f"{flag} is for a server, and not for an Engine" for flag in flags if _is_for_server(parser, flag)]
    if problems:
        raise ConfigError("; ".join(problems))
    # A library is quiet unless asked. Of two values for a flag, the later wins.
    argv = ["--log-level=warning", *argv]
    args = parser.parse_args(argv)
    if args.nnodes > 1:
        raise ConfigError("--nnodes is for a server, and not for an Engine, whose ranks share a host")
    return argv, args


def _is_for_server(parser: Parser, flag: str) -> bool:
    if flag == "--random-seed":
        return False
    return flag in _COMMAND_FLAGS or parser.group_of(flag) in _SERVER_GROUPS


def as_json(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields as a server would receive them: tuples and arrays become lists, keys strings, images base64."""
    plain = {}
    for name, value in fields.items():
        if value is None:
            continue
        try:
            plain[name] = json.loads(json.dumps(value, default=_as_plain))
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(name, f"cannot be written as JSON: {error}") from None
        except OSError as error:
            raise RequestError(name, f"has an image that cannot be read: {error}") from None
    return plain


def _as_plain(value: Any) -> Any:
    if isinstance(value, Image.Image):
        value = encode_picture(value)
    if isinstance(value, Path):
        value = value.read_bytes()
    if isinstance(value, bytes):
        return pybase64.b64encode_as_string(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def make_body(fields: dict[str, Any], kind: type[Parsed]) -> Parsed:
    if fields.get("stream"):
        raise RequestError("stream", "is not supported by an Engine")
    check_known(fields, kind)
    return validate(fields, kind)


def check_known(fields: Any, kind: type[Body]) -> None:
    """A server lets unknown fields pass, for the sake of other servers' clients. Here one can only be a mistake."""
    if not isinstance(fields, dict):
        return
    known = {*kind.model_fields, *kind.unsupported}
    for field in kind.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            known.update(map(str, field.validation_alias.choices))
    for name in fields:
        if name not in known:
            raise RequestError(name, f"is not a known field; those here are {', '.join(kind.model_fields)}")
