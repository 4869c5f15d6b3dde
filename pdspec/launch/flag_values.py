"""Parsers for the values of flags. Each refusal says what the value should be."""

import argparse
import contextlib
import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from pdspec.core.config import BatchTable

_MULTIPLIERS = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_HOST = r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?"
_ORIGIN = re.compile(rf"([a-z][a-z0-9+.-]*)://{_HOST}/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def number(kind: Callable[[str], Any], least: float, most: float = math.inf) -> Callable[[str], Any]:
    noun = "whole number" if kind is int else "number"
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = kind(text)
            if least <= value <= most:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {bounds}")

    return parse


count = number(int, 1)
seconds = number(float, 0.001, 1e9)
port = number(int, 0, 65535)


def underscored(text: str) -> str:
    return text.replace("-", "_")


def log_level(text: str) -> str:
    level = text.lower()
    return "warning" if level == "warn" else level


def token_count(text: str) -> int:
    """A count, which may be written as 32k or 32Ki."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([A-Za-z]+)", text)
    if match and match[2] in _MULTIPLIERS:
        text = str(int(Fraction(match[1]) * _MULTIPLIERS[match[2]]))
    return int(count(text))


def memory_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MG]i?)B?", text)
    if not match or not Fraction(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with its unit, such as 80GiB or 141GB")
    return int(Fraction(match[1]) * _MULTIPLIERS[match[2]])


def chunk_size(text: str) -> int:
    return 2**31 if text == "-1" else token_count(text)


def json_object(text: str) -> str:
    try:
        is_object = not text or isinstance(json.loads(text), dict)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not is_object:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return text


def image_settings(text: str) -> str:
    """SGLang has a section for each kind of input. This gives that for images."""
    sections = json.loads(json_object(text) or "{}")
    settings = sections.pop("image", {})
    if sections or not isinstance(settings, dict):
        raise argparse.ArgumentTypeError(f'{text!r} must have only "image", and an object there')
    return json.dumps(settings) if settings else ""


def host_list(text: str) -> list[str]:
    """One host, or a comma list."""
    hosts = [name.strip().lower() for name in text.split(",")]
    for host in hosts:
        if not re.fullmatch(_HOST, host):
            raise argparse.ArgumentTypeError(f"{host!r} is not a host, such as cdn.example.com or minio:9000")
    return hosts


def origin_list(text: str) -> list[str]:
    """One origin, a comma list, or a JSON list as vLLM takes."""
    names = text.split(",")
    if text.lstrip().startswith("["):
        with contextlib.suppress(ValueError):
            names = json.loads(text)
    return [_origin(str(name).strip()) for name in names]


def _origin(text: str) -> str:
    """As a browser writes it, since origins are compared as text."""
    if text == "*":
        return text
    match = _ORIGIN.fullmatch(text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not * or an origin, such as https://example.com:8443")
    scheme, host, port_suffix = match.groups("")
    if port_suffix == _DEFAULT_PORTS.get(scheme):
        port_suffix = ""
    return f"{scheme}://{host}{port_suffix}"


def count_or_table(text: str) -> int | BatchTable:
    try:
        return BatchTable.parse(text) if "|" in text else int(count(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
