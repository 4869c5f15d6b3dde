"""Rewrites the keywords that apply several schemas to one value."""

from typing import Any, NamedTuple

from pdspec.text.schemas import unions
from pdspec.text.schemas.document import Document, compile_problem
from pdspec.text.schemas.tree import COMBINERS, NEVER, Node, SchemaError, referent, replace

_CONDITIONS = ("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas")
_DYNAMIC_REFS = ("$dynamicRef", "$recursiveRef")
_UNEVALUATED = {"unevaluatedItems": "items", "unevaluatedProperties": "additionalProperties"}
_MERGED = ("oneOf", "allOf", "$ref", "anyOf", "enum", "patternProperties")  # with the keywords beside them


def rewrite_conditions(document: Document, node: Node, where: str) -> None:
    if node.get("not") in ({}, True):
        replace(node, NEVER)
    stands_alone = node.keys().isdisjoint((*COMBINERS, *_CONDITIONS, *_DYNAMIC_REFS))
    if "then" not in node and "else" not in node:
        node.pop("if", None)
    for keyword in ("then", "else", "minContains", "maxContains"):  # these act only through another
        node.pop(keyword, None)
    for keyword, plain in _UNEVALUATED.items():
        if keyword in node and stands_alone:
            node.setdefault(plain, node.pop(keyword))
    for keyword in (*_CONDITIONS, *_DYNAMIC_REFS, *_UNEVALUATED):
        if keyword in node:
            document.drop(node, keyword, where)


def rewrite_one_of(document: Document, node: Node) -> None:
    """One that is left is llguidance's to prove exclusive, which it does only without references."""
    discriminator = node.pop("discriminator", None)
    if "oneOf" not in node:
        return
    if isinstance(discriminator, dict) and isinstance(tag := discriminator.get("propertyName"), str):
        for branch in node["oneOf"]:
            _require_tag(document, branch, tag)
    if document.strict and not unions.are_exclusive(document.definitions, node["oneOf"]):
        return
    if "anyOf" in node:
        node.setdefault("allOf", []).append({"anyOf": node.pop("oneOf")})
    else:
        node["anyOf"] = node.pop("oneOf")


def _require_tag(document: Document, branch: Any, tag: str) -> None:
    """pydantic does not list a tag that has a default as required, yet needs it to choose a branch."""
    for model in unions.alternatives(document.definitions, branch):
        required = model.get("required", [])
        if tag in model.get("properties", {}) and tag not in required:
            model["required"] = [*required, tag]


def inline_impossible_definitions(document: Document) -> None:
    """llguidance skips a property or a branch that allows no value, unless it gets there by a reference."""
    for node, _ in document.nodes():
        if "$ref" in node and referent(document.definitions, node) in (False, NEVER):
            replace(node, NEVER)


class _Intersection(NamedTuple):
    """A node whose parts llguidance must merge, which it cannot always do."""

    node: Node
    where: str
    keyword: str
    exact: Node
    loose: Node


def loosen_intersections(document: Document) -> None:
    """What fails now depends on several nodes at once, so only the whole schema can show it."""
    intersections = [found for node, where in document.nodes() if (found := _intersection(node, where))]
    for intersection in intersections:
        replace(intersection.node, intersection.loose)
    if problem := compile_problem(document.schema()):
        raise SchemaError(f"cannot be used: {problem}")
    _restore(document, intersections)


def _intersection(node: Node, where: str) -> _Intersection | None:
    keyword = next((keyword for keyword in _MERGED if keyword in node), None)
    if keyword is None:
        return None
    if keyword in ("$ref", "anyOf", "enum") and "properties" not in node:
        loose = {keyword: node[keyword]}
    else:
        loose = {name: value for name, value in node.items() if name not in _MERGED}
        if "patternProperties" in node:
            loose.pop("additionalProperties", None)
    return None if loose == node else _Intersection(node, where, keyword, dict(node), loose)


def _restore(document: Document, intersections: list[_Intersection]) -> None:
    """As many as compile, found by halving."""
    for intersection in intersections:
        replace(intersection.node, intersection.exact)
    problem = compile_problem(document.schema())
    if not problem:
        return
    for intersection in intersections:
        replace(intersection.node, intersection.loose)
    if len(intersections) == 1:
        keyword = intersections[0].keyword
        reason = "its branches may overlap" if problem.startswith("oneOf") else problem
        document.give_up(keyword, intersections[0].where, reason)
        return
    middle = len(intersections) // 2
    _restore(document, intersections[:middle])
    _restore(document, intersections[middle:])
