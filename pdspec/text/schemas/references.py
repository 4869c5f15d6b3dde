"""Gathers all that a schema refers to under its `$defs`, so that any part can be rewritten or used alone."""

import copy
import re
from typing import Any
from urllib.parse import unquote, urljoin

from pdspec.text.schemas.tree import DEFINITIONS, REF_PREFIX, Node, SchemaError, children, referent, walk

# Descriptions are most of a tool's length, by which a check is judged to need a process of its own.
_UNUSED = (*DEFINITIONS, "$id", "id", "$anchor", "$comment", "title", "description", "default", "examples")
_MAX_NODES = 50_000  # llguidance's own limit
_ROOT_URI = "/"


def self_contained(schema: Node) -> tuple[Node, dict[str, str]]:
    """A copy with the same grammar, and the JSON pointer that each of its `$defs` came from. Nothing is fetched."""
    try:
        return _Gatherer(schema).run()
    except ValueError as error:  # from urljoin
        raise SchemaError(f"is invalid: an $id or $ref is not a URI: {error}") from None


class _Gatherer:
    def __init__(self, schema: Node) -> None:
        self._schema = schema
        self._id_keyword = "id" if "draft-04" in str(schema.get("$schema")) else "$id"
        self._pointers = {_ROOT_URI: "#"}  # of the nodes that have an $id or an anchor, by URI
        self._bases: dict[str, str] = {}  # the URI against which a node's $ref is resolved, by its pointer
        self._names: dict[str, str] = {}  # in the new $defs, by pointer
        self._pending: list[tuple[str, Any]] = []  # a pointer, and what is there
        self._num_nodes = 0

    def run(self) -> tuple[Node, dict[str, str]]:
        self._index(self._schema, "#", _ROOT_URI)
        root: Node = self._copy(self._schema, "#")
        definitions = {}
        while self._pending:
            where, target = self._pending.pop()
            definitions[self._names[where]] = self._copy(target, where)
        # pydantic makes a recursive model a bare reference, which would hide its properties.
        if root.keys() - {"$schema", "x-guidance", "type"} == {"$ref"}:
            target = referent(definitions, root)
            if isinstance(target, dict) and root.get("type") in (None, target.get("type")):
                del root["$ref"]
                root |= copy.deepcopy(target)
        if definitions:
            root["$defs"] = definitions
        return root, {name: where for where, name in self._names.items()}

    def _index(self, node: Node, where: str, base: str) -> None:
        own_id = node.get(self._id_keyword)
        if isinstance(own_id, str):
            address, _, anchor = own_id.partition("#")
            base = urljoin(base, address)
            self._pointers.setdefault(f"{base}#{anchor}" if anchor else base, where)
        if "$anchor" in node:
            self._pointers[f"{base}#{node['$anchor']}"] = where
        self._bases[where] = base
        for child, child_where in children(node, where):
            self._index(child, child_where, base)

    def _copy(self, schema: Any, origin: str) -> Any:
        schema = copy.deepcopy(schema)
        for node, where in walk(schema, origin):
            self._num_nodes += 1
            if self._num_nodes > _MAX_NODES:
                raise SchemaError("is too large")
            for keyword in _UNUSED:
                node.pop(keyword, None)
            if "$ref" in node:
                node["$ref"] = REF_PREFIX + self._define(node["$ref"], where)
        return schema

    def _define(self, reference: Any, where: str) -> str:
        try:
            pointer = self._resolve(reference, where)
            target = self._follow(pointer)
        except (LookupError, TypeError):
            raise SchemaError(f"is invalid: the $ref {reference!r:.200} at {where} names no part of it") from None
        if pointer not in self._names:
            label = re.sub(r"[^A-Za-z0-9_]", "", pointer.rpartition("/")[2])[:40]
            self._names[pointer] = f"{label}-{len(self._names)}"
            self._pending.append((pointer, target))
        return self._names[pointer]

    def _resolve(self, reference: Any, where: str) -> str:
        if not isinstance(reference, str):
            raise TypeError
        address, _, fragment = reference.partition("#")
        uri = urljoin(self._bases.get(where, self._bases["#"]), address)
        if fragment and not fragment.startswith("/"):
            return self._pointers[f"{uri}#{fragment}"]
        return self._pointers[uri] + unquote(fragment)

    def _follow(self, pointer: str) -> Any:
        value: Any = self._schema
        for step in pointer.split("/")[1:]:
            if isinstance(value, list) and step.isdecimal():
                value = value[int(step)]
            else:
                value = value[step.replace("~1", "/").replace("~0", "~")]
        return value
