"""Finds where a schema leaves the parser too many ways to go on. llguidance would fail only on getting there."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from pdspec.text.schemas import unions
from pdspec.text.schemas.tree import Node, walk

PROBLEM = "too many optional properties or alternatives can come at one place"
# An estimate of the parser's items in one row, well within the limits of sampling/matcher.py for a row and a mask.
# A mask's time grows with its square.
_MAX_ITEMS = 6400
_OPTIONAL_ITEMS = 4  # for an optional property, or an array
_UNNAMED_ITEMS = 8  # for the properties that an object does not name
_MAX_PLACES = 20_000  # references can make exponentially many


class Place(NamedTuple):
    """A value in the text."""

    schemas: list[Node]  # several, where the values around it have alternatives
    nodes: list[Node]  # the objects, arrays and enums among their alternatives


def too_wide(root: Node, definitions: Node) -> Place | None:
    if sum(_items(node) for node, _ in walk(root | {"$defs": definitions})) <= _MAX_ITEMS:
        return None
    seen: set[frozenset[int]] = set()
    pending: list[list[Any]] = [[root]]
    while pending and len(seen) < _MAX_PLACES:
        schemas = [schema for schema in pending.pop() if isinstance(schema, dict)]
        nodes = [node for node in unions.reachable(definitions, schemas) if _items(node)]
        identity = frozenset(map(id, nodes))
        if identity in seen:
            continue
        seen.add(identity)
        groups, opening_values = _part_company(nodes)
        pending += opening_values
        for group in groups:
            if max(len(nodes), sum(map(_items, group))) > _MAX_ITEMS:
                return Place(schemas, nodes)
            pending += _members(group)
    return None


def _items(node: Node) -> int:
    """Scalars take none, since the lexer tells them apart."""
    listed = [node.get("const"), *_get(node, "enum", list)]
    items = sum(isinstance(value, dict | list) for value in listed)
    named_types = [node.get("type"), *_get(node, "type", list)]
    if "array" in named_types or node.keys() & {"items", "prefixItems"}:
        items += _OPTIONAL_ITEMS
    if "object" in named_types or node.keys() & {"properties", "patternProperties", "additionalProperties", "required"}:
        items += _object_items(node)
    return items


def _object_items(node: Node) -> int:
    required = _required(node)
    is_optional = [name not in required for name in _get(node, "properties", dict)]
    runs = [len(list(run)) for optional, run in itertools.groupby(is_optional) if optional]
    items = 1 + _OPTIONAL_ITEMS * max(runs, default=0)
    if node.get("additionalProperties") is not False or "patternProperties" in node:
        items += _UNNAMED_ITEMS
    least = _get(node, "minProperties", int)
    if least > len(required) and node.get("maxProperties") != least:
        # llguidance repeats the object for each property that could make up the count.
        items += 3 * sum(is_optional) ** 2
    return items


def _part_company(nodes: list[Node]) -> tuple[list[list[Node]], list[list[Any]]]:
    """Objects part at the required properties with which they begin, by a name or by a tag.

    Returns the groups that stay together, and the schemas for each of those properties.
    """
    openings = {id(node): _opening(node) for node in nodes}
    groups = []
    values = []
    pending = [(nodes, 0)]
    while pending:
        group, position = pending.pop()
        if len(group) < 2 or any(len(openings[id(node)]) <= position for node in group):
            groups.append(group)
            continue
        by_name = defaultdict(list)
        for node in group:
            by_name[openings[id(node)][position]].append(node)
        for name, named in by_name.items():
            schemas = [node["properties"][name] for node in named]
            values.append(schemas)
            pending += [(tagged, position + 1) for tagged in _by_tag(named, schemas)]
    return groups, values


def _opening(node: Node) -> list[str]:
    return list(itertools.takewhile(_required(node).__contains__, _get(node, "properties", dict)))


def _by_tag(nodes: list[Node], tag_schemas: list[Any]) -> list[list[Node]]:
    """One group, unless each tag has values of its own, or the very same as another."""
    groups = defaultdict(list)
    for node, schema in zip(nodes, tag_schemas, strict=True):
        if not isinstance(schema, dict):
            return [nodes]
        listed = [schema["const"]] if "const" in schema else _get(schema, "enum", list)
        groups[frozenset(map(repr, listed))].append(node)
    overlap = sum(map(len, groups)) > len(frozenset().union(*groups))
    return [nodes] if overlap or not all(groups) else list(groups.values())


def _members(nodes: list[Node]) -> Iterator[list[Any]]:
    """For each property and for the elements, the schemas that the nodes have for it."""
    by_name = defaultdict(list)
    unnamed = []
    elements = []
    for node in nodes:
        for name, schema in _get(node, "properties", dict).items():
            by_name[name].append(schema)
        unnamed += [node.get("additionalProperties"), *_get(node, "patternProperties", dict).values()]
        elements += [node.get("items"), *_get(node, "items", list), *_get(node, "prefixItems", list)]
    yield from by_name.values()
    yield unnamed
    yield elements


def _required(node: Node) -> set[str]:
    return set(map(str, _get(node, "required", list)))


def _get(node: Node, keyword: str, kind: type) -> Any:
    """Empty where malformed, which llguidance lets pass in a keyword that is for another type."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()
