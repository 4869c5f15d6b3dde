"""Turns a JSON Schema into one that llguidance enforces. docs/grammars.md lists what becomes of each keyword."""

import functools
import json

from pdspec.core.errors import RequestError
from pdspec.text import grammar_check
from pdspec.text.grammar_check import Verdict
from pdspec.text.schemas.document import Document
from pdspec.text.schemas.references import self_contained
from pdspec.text.schemas.rewrite import rewrite
from pdspec.text.schemas.tree import Node, SchemaError

_SHORT_SCHEMA_CHARS = 8 << 10


def enforceable(schema: Node, strict: bool, field: str, subject: str = "") -> Node:
    """A schema for `grammars.json_rule`, in which each `$ref` names a member of the top-level `$defs`.

    What cannot be enforced is refused if `strict`, and otherwise left out. An error blames the request's `field`,
    and names `subject`, such as "the tool get_weather". Blocks, but not the interpreter.
    """
    source = json.dumps(schema)
    convert = _convert_short if len(source) <= _SHORT_SCHEMA_CHARS else _convert_long
    verdict = convert(source, strict)
    if verdict.problem:
        whose = f"the schema of {subject}" if subject else "the schema"
        raise RequestError(field, f"{whose} {verdict.problem}")
    result: Node = json.loads(verdict.grammar)
    return result


def _convert(source: str, strict: bool) -> Verdict:
    try:
        root, origins = self_contained(json.loads(source))
    except SchemaError as error:
        return Verdict(problem=str(error))
    document = Document(root, origins, strict)
    if grammar_check.is_long(json.dumps(root), is_ebnf=False):
        return grammar_check.run_in_child(_rewrite, document)
    return _rewrite(document)


# An agent sends the same tools on every turn. Few long ones are kept, which bounds the memory.
_convert_short = functools.lru_cache(maxsize=1024)(_convert)
_convert_long = functools.lru_cache(maxsize=32)(_convert)


def _rewrite(document: Document) -> Verdict:
    try:
        rewrite(document)
    except SchemaError as error:
        return Verdict(problem=str(error))
    return Verdict(json.dumps(document.schema()))
