"""Finds a request's one grammar among its options."""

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


def from_options(options: SamplingFields, dialect_grammar: FieldGrammar | None = None) -> str:
    """Empty if the request has no grammar. `dialect_grammar` comes from a field of the dialect's own."""
    fields = options.grammar_fields()
    if dialect_grammar:
        fields.append(dialect_grammar.field)
    if len(fields) > 1:
        raise RequestError(fields[0], f"cannot be used together with {fields[1]}")
    if fields and options.ignore_eos:
        problem = f"cannot be used with {fields[0]}, as a grammar ends with the end token"
        raise RequestError("ignore_eos", problem)

    if options.json_schema is not None:
        return grammars.from_schema(_parse_schema(options.json_schema), "json_schema")
    if options.regex is not None:
        return grammars.from_regex(options.regex, "regex")
    if options.ebnf is not None:
        return grammars.from_ebnf(options.ebnf, "ebnf")
    return dialect_grammar.grammar if dialect_grammar else ""


async def from_options_on_thread(options: SamplingFields, dialect_grammar: FieldGrammar | None) -> str:
    if not dialect_grammar and not options.grammar_fields():
        return ""
    is_long = grammar_check.is_long(options.ebnf or "", is_ebnf=True)
    threads = _LONG_CHECKS if is_long else None
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(threads, from_options, options, dialect_grammar)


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
