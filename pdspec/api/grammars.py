"""Turns schemas, regular expressions and EBNF into llguidance grammars, and checks them before any worker sees them."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher
from pydantic_core import PydanticCustomError

from pdspec.api.fields import SamplingFields, check_json
from pdspec.core.errors import RequestError
from pdspec.text import grammar_check

# With free white space a small model can pad for ever. Fixed separators are also forced, and so drafted for nothing.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A long EBNF can take seconds, so it does not wait on the threads that tokenise every prompt.
_LONG_CHECKS = ThreadPoolExecutor(2, "ebnf")


def json_rule(schema: dict[str, Any]) -> str:
    """For use in a Lark grammar."""
    own = schema.get("x-guidance")
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | (own if isinstance(own, dict) else {})})}"


def from_lark(lark: str, field: str) -> str:
    return _checked(LLMatcher.grammar_from_lark(lark), field)


def from_schema(schema: dict[str, Any], field: str) -> str:
    return from_lark(f"start: {json_rule(schema)}", field)


def from_options(options: SamplingFields, other: tuple[str, str] | None = None) -> str:
    """The request's one grammar, if it has one. `other` is the name and the grammar of a dialect's own field."""
    given = [name for name in ("json_schema", "regex", "ebnf") if getattr(options, name) is not None]
    if len(names := given + ([other[0]] if other else [])) > 1:
        raise RequestError(names[0], f"cannot be used together with {names[1]}")
    if names and options.ignore_eos:
        raise RequestError("ignore_eos", f"cannot be used with {names[0]}, as a grammar ends with the end token")
    if options.json_schema is not None:
        return from_schema(_parse_schema(options.json_schema), "json_schema")
    if options.regex is not None:
        return _checked(LLMatcher.grammar_from_regex(options.regex), "regex")
    if options.ebnf is not None:
        return _checked(options.ebnf, "ebnf", is_ebnf=True)
    return other[1] if other else ""


async def from_options_on_thread(options: SamplingFields, other: tuple[str, str] | None) -> str:
    is_long = grammar_check.is_long(options.ebnf or "", is_ebnf=True)
    threads = _LONG_CHECKS if is_long else None
    return await asyncio.get_running_loop().run_in_executor(threads, from_options, options, other)


def _parse_schema(schema: str | dict[str, Any]) -> dict[str, Any]:
    try:
        parsed = check_json(json.loads(schema)) if isinstance(schema, str) else schema
    except (ValueError, RecursionError, PydanticCustomError) as error:
        raise RequestError("json_schema", f"is not a usable JSON value: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError("json_schema", "must be a JSON object")
    return parsed


def _checked(grammar: str, field: str, is_ebnf: bool = False) -> str:
    verdict = grammar_check.check(grammar, is_ebnf)
    if verdict.problem:
        raise RequestError(field, verdict.problem)
    return verdict.grammar
