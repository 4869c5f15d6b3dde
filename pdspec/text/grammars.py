"""Makes llguidance grammars in its Lark form, and checks each before any worker sees it.

Each function takes the name of the request's field that an error should blame.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher

from pdspec.core.errors import RequestError
from pdspec.text import grammar_check, schemas

# With free white space a small model can pad for ever.
# Fixed separators are also forced tokens, which are drafted at no cost.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class FieldGrammar(NamedTuple):
    field: str  # the request's field that asks for it
    grammar: str


def json_rule(schema: dict[str, Any]) -> str:
    """For use in a Lark grammar."""
    layout = _JSON_LAYOUT
    if isinstance(own_layout := schema.get("x-guidance"), dict):
        layout = layout | own_layout
    return f"%json {json.dumps(schema | {'x-guidance': layout})}"


def regex_rule(regex: str) -> str:
    """A complete Lark grammar, not yet checked."""
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"]
    return str(grammar["lark_grammar"])


def from_lark(lark: str, field: str, subgrammars: Mapping[str, str] | None = None) -> str:
    """`lark` refers to each of the `subgrammars` as `@name`."""
    if not subgrammars:
        return _checked(lark, field)
    named = [{"name": name, "lark_grammar": source} for name, source in subgrammars.items()]
    combined = json.dumps({"grammars": [{"lark_grammar": lark}, *named]})
    return _checked(combined, field, embedded=subgrammars.values())


def from_schema(schema: dict[str, Any], field: str, strict: bool = False) -> str:
    return from_lark(f"start: {json_rule(schemas.enforceable(schema, strict, field))}", field)


def from_regex(regex: str, field: str) -> str:
    return from_lark(regex_rule(regex), field)


def from_ebnf(source: str, field: str) -> str:
    """The source is GBNF or Lark."""
    return _checked(source, field, is_ebnf=True)


def _checked(grammar: str, field: str, is_ebnf: bool = False, embedded: Iterable[str] = ()) -> str:
    verdict = grammar_check.check(grammar, is_ebnf, embedded)
    if verdict.problem:
        raise RequestError(field, verdict.problem)
    return verdict.grammar
