"""Rewrites the keywords of strings and numbers."""

from pdspec.text.schemas import patterns, unions
from pdspec.text.schemas.document import UNSATISFIABLE, Document, compile_problem
from pdspec.text.schemas.tree import Node, SchemaError

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_LARGEST_BOUND = 9 * 10**18  # llguidance counts in 64 bits


def rewrite_format(document: Document, node: Node, where: str) -> None:
    name = node.get("format")
    if name is None or name in patterns.NATIVE_FORMATS:
        return
    del node["format"]
    # zod names its own formats, and spells each out as a pattern.
    is_spelled_out = any("pattern" in part for part in (node, *node.get("allOf", ())) if isinstance(part, dict))
    if is_spelled_out or name in patterns.ANNOTATING_FORMATS or "string" not in unions.types(node):
        return
    if name in patterns.FORMAT_PATTERNS:
        node["pattern"] = patterns.FORMAT_PATTERNS[name]
    elif name == "ipvanyaddress":
        node.setdefault("allOf", []).append({"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    else:
        document.give_up("format", where, f"{name!r:.80} is not a known format")


def rewrite_string(document: Document, node: Node, where: str) -> None:
    if "string" not in unions.types(node):
        return
    outline: Node = {"type": "string"}
    if "pattern" in node and (conditions := _split_pattern(document, node, where)):
        outline["allOf"] = conditions
        node["allOf"] = [*node.get("allOf", []), *conditions]
    if "pattern" in node and "format" in node:
        # A format is the vaguer of the two. zod's time has no zone, which the format needs.
        both = {"pattern": node["pattern"], "format": node["format"]}
        if compile_problem(outline | both).startswith(UNSATISFIABLE):
            del node["format"]
    document.keep_what_compiles(node, where, outline, ("pattern", "format", "minLength", "maxLength"))


def _split_pattern(document: Document, node: Node, where: str) -> list[Node]:
    """Leaves the node a pattern that compiles or none, and returns what else its text must match."""
    if not compile_problem({"type": "string", "pattern": node["pattern"]}):
        return []
    if not patterns.is_balanced(node["pattern"]):
        raise SchemaError(f"is invalid: pattern at {where} has unbalanced parentheses")
    parts = patterns.conjuncts(node.pop("pattern"))
    loose = [patterns.without_assertions(part) for part in parts]
    for attempt in (parts, loose, loose[:1]):
        conditions = [{"pattern": part} for part in attempt]
        if not compile_problem({"type": "string", "allOf": conditions}):
            node["pattern"] = attempt[0]
            return conditions[1:]
        document.give_up("pattern", where, "it looks around or refers back, or is too complex")
    return []


def rewrite_number(document: Document, node: Node, where: str) -> None:
    if "number" not in unions.types(node):
        return
    if document.strict:  # such a bound is the range of a machine's type, and a narrower one keeps the values valid
        for keyword in node.keys() & _LOWER_BOUNDS:
            node[keyword] = max(node[keyword], -_LARGEST_BOUND)
        for keyword in node.keys() & _UPPER_BOUNDS:
            node[keyword] = min(node[keyword], _LARGEST_BOUND)
    outline = {"type": "integer" if node.get("type") == "integer" else "number"}
    document.keep_what_compiles(node, where, outline, (*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"))
