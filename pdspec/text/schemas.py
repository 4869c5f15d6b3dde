"""Turns a JSON Schema into one that llguidance can enforce."""

from typing import Any

from pdspec.core.errors import RequestError
from pdspec.text import grammar_check, grammars


def enforceable(schema: dict[str, Any], strict: bool, field: str, subject: str = "") -> dict[str, Any]:
    """A schema for `grammars.json_rule`. An error blames `field`, and names `subject`."""
    candidates = [schema] if strict else [schema, schema | {"x-guidance": {"lenient": True}}]
    for candidate in candidates:
        problem = grammar_check.check(f"start: {grammars.json_rule(candidate)}", is_ebnf=False).problem
        if not problem:
            return candidate
    raise RequestError(field, f"{subject}: {problem}" if subject else problem)
