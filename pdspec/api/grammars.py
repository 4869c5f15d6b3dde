"""Finds the one grammar of a response's content among a request's fields."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic_core import PydanticCustomError

from pdspec.api.fields import SamplingFields, check_json
from pdspec.core.errors import RequestError
from pdspec.text import grammar_check, grammars
from pdspec.text.grammars import FieldGrammar

# A long EBNF can take seconds, so it stays off the threads that tokenise every prompt.
_LONG_CHECKS = ThreadPoolExecutor(2, "ebnf")


async def from_fields(fields: SamplingFields) -> FieldGrammar | None:
    if not _given(fields):
        return None
    is_long = grammar_check.is_long(fields.ebnf or "", is_ebnf=True)
    threads = _LONG_CHECKS if is_long else None
    return await asyncio.get_running_loop().run_in_executor(threads, from_fields_blocking, fields)


def from_fields_blocking(fields: SamplingFields) -> FieldGrammar | None:
    given = _given(fields)
    if len(given) > 1:
        raise RequestError(given[0], f"cannot be used together with {given[1]}")
    if output := fields.output_schema():
        return FieldGrammar(output.field, grammars.from_schema(output.schema, output.field, output.strict))
    if fields.json_schema is not None:
        return FieldGrammar("json_schema", grammars.from_schema(_parse_schema(fields.json_schema), "json_schema"))
    if fields.regex is not None:
        return FieldGrammar("regex", grammars.from_regex(fields.regex, "regex"))
    if fields.ebnf is not None:
        return FieldGrammar("ebnf", grammars.from_ebnf(fields.ebnf, "ebnf"))
    return None


def _given(fields: SamplingFields) -> list[str]:
    names = [name for name in ("json_schema", "regex", "ebnf") if getattr(fields, name) is not None]
    if output := fields.output_schema():
        names.append(output.field)
    return names


def _parse_schema(schema: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    try:
        parsed = check_json(json.loads(schema))
    except (ValueError, RecursionError, PydanticCustomError) as error:
        raise RequestError("json_schema", f"is not a usable JSON value: {error}") from None
    if not isinstance(parsed, dict):
        raise RequestError("json_schema", "must be a JSON object")
    return parsed
