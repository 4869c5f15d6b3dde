"""Puts what llguidance lacks in terms of what it has, and leaves out or refuses the rest."""

import copy
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pdspec.text import grammar_check, grammars
from pdspec.text.schemas import patterns, unions, width
from pdspec.text.schemas.spelling import respell
from pdspec.text.schemas.tree import REF_PREFIX, Node, SchemaError, referent, replace, walk

_NEVER: Node = {"enum": []}
_COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
_MERGED = ("oneOf", "allOf", "$ref", "anyOf", "enum", "patternProperties")  # with the keywords beside them
_CONDITIONS = ("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas")
_DYNAMIC_REFS = ("$dynamicRef", "$recursiveRef")
_UNEVALUATED = {"unevaluatedItems": "items", "unevaluatedProperties": "additionalProperties"}
_PROPERTY_COUNTS = ("minProperties", "maxProperties")
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_LARGEST_BOUND = 9 * 10**18  # llguidance counts in 64 bits
# A set is enforced by listing each order of each subset.
_MAX_SET_LISTS = 65  # all those of four values
_MAX_SET_CHARS = 4 << 10
_TOO_WIDE = "too many optional properties or alternatives can come at one place"
_UNSATISFIABLE = "Unsatisfiable schema"


class _Intersection(NamedTuple):
    """A node whose parts llguidance must merge, which it cannot always do."""

    node: Node
    where: str
    keyword: str
    exact: Node
    loose: Node


class Rewriter:
    """Works on a self-contained schema. A schema that llguidance takes as it is stays so, and keeps its tokens."""

    def __init__(self, schema: Node, origins: dict[str, str], strict: bool) -> None:
        self._root = dict(schema)
        self._definitions: dict[str, Any] = self._root.pop("$defs", {})
        self._layout = self._root.pop("x-guidance", None)
        self._origins = origins
        self._strict = strict

    def run(self) -> Node:
        if not width.too_wide(self._root, self._definitions) and not _problem(self._schema()):
            return self._schema()
        for node, where in self._nodes():
            respell(node, where)
        for node, where in self._nodes():
            self._conditions(node, where)
            self._one_of(node)
            self._unique_items(node, where)
            self._property_names(node, where)
            self._object(node, where)
            self._format(node, where)
            self._string(node, where)
            self._number(node, where)
        self._inline_impossible_definitions()
        while place := width.too_wide(self._root, self._definitions):
            self._simplify_wide(place)
        if _problem(self._schema()):
            self._loosen_intersections()
        return self._schema()

    def _schema(self) -> Node:
        extras = {"$defs": self._definitions, "x-guidance": self._layout}
        return self._root | {keyword: value for keyword, value in extras.items() if value}

    def _nodes(self) -> Iterator[tuple[Node, str]]:
        """With their places in the user's schema. Definitions that the caller adds are visited too."""
        yield from walk(self._root)
        visited = 0
        while names := list(self._definitions)[visited:]:
            visited += len(names)
            for name in names:
                yield from walk(self._definitions[name], self._origins[name])

    def _define(self, schema: Any, origin: str) -> str:
        name = str(len(self._definitions))  # the user's own have a hyphen
        self._definitions[name] = schema
        self._origins[name] = origin
        return REF_PREFIX + name

    def _give_up(self, keyword: str, where: str, reason: str = "") -> None:
        if self._strict:
            detail = f" ({reason})" if reason else ""
            raise SchemaError(
                f"is strict, but {keyword} at {where} cannot be enforced{detail}. Remove it, or turn strict off"
            )

    def _drop(self, node: Node, keyword: str, where: str, reason: str = "") -> None:
        self._give_up(keyword, where, reason)
        del node[keyword]

    def _conditions(self, node: Node, where: str) -> None:
        if node.get("not") in ({}, True):
            replace(node, _NEVER)
        stands_alone = node.keys().isdisjoint((*_COMBINERS, *_CONDITIONS, *_DYNAMIC_REFS))
        if "then" not in node and "else" not in node:
            node.pop("if", None)
        for keyword in ("then", "else", "minContains", "maxContains"):  # these act only through another
            node.pop(keyword, None)
        for keyword, plain in _UNEVALUATED.items():
            if keyword in node and stands_alone:
                node.setdefault(plain, node.pop(keyword))
        for keyword in (*_CONDITIONS, *_DYNAMIC_REFS, *_UNEVALUATED):
            if keyword in node:
                self._drop(node, keyword, where)

    def _one_of(self, node: Node) -> None:
        """One that is left is llguidance's to prove exclusive, which it does only without references."""
        discriminator = node.pop("discriminator", None)
        if "oneOf" not in node:
            return
        if isinstance(discriminator, dict) and isinstance(tag := discriminator.get("propertyName"), str):
            for branch in node["oneOf"]:
                self._require_tag(branch, tag)
        if self._strict and not unions.are_exclusive(self._definitions, node["oneOf"]):
            return
        if "anyOf" in node:
            node.setdefault("allOf", []).append({"anyOf": node.pop("oneOf")})
        else:
            node["anyOf"] = node.pop("oneOf")

    def _require_tag(self, branch: Any, tag: str) -> None:
        """pydantic does not list a tag that has a default as required, yet needs it to choose a branch."""
        if not isinstance(branch, dict):
            return
        model = referent(self._definitions, branch) if "$ref" in branch else branch
        if not isinstance(model, dict) or tag not in model.get("properties", {}) or tag in model.get("required", []):
            return
        if model is not branch:  # its other uses need no tag
            model = copy.deepcopy(model)
            branch["$ref"] = self._define(model, self._origins[branch["$ref"].removeprefix(REF_PREFIX)])
        model["required"] = [*model.get("required", []), tag]

    def _unique_items(self, node: Node, where: str) -> None:
        if not node.pop("uniqueItems", False) or "array" not in unions.types(node) or node.get("maxItems", 2) < 2:
            return
        lists = self._lists_without_repeats(node)
        if lists is None:
            self._give_up("uniqueItems", where)
        else:
            node["enum"] = lists

    def _lists_without_repeats(self, node: Node) -> list[list[Any]] | None:
        values = unions.values(self._definitions, node.get("items", True))
        if values is None or node.get("type") != "array" or node.keys() & {"prefixItems", "enum"}:
            return None
        longest = min(len(values), node.get("maxItems", len(values)))
        lengths = range(node.get("minItems", 0), longest + 1)
        orders = itertools.chain.from_iterable(itertools.permutations(values.values(), length) for length in lengths)
        lists = [list(order) for order in itertools.islice(orders, _MAX_SET_LISTS + 1)]
        if len(lists) > _MAX_SET_LISTS or len(json.dumps(lists)) > _MAX_SET_CHARS:
            return None
        return lists

    def _property_names(self, node: Node, where: str) -> None:
        key = self._key_schema(node.pop("propertyNames", True))
        if not key:
            return
        value = node.get("additionalProperties", True)
        names = None
        if key.keys() in ({"enum"}, {"const"}):
            names = unions.values(self._definitions, key)
        if "patternProperties" in node:
            self._give_up("propertyNames", where)
        elif names is not None:
            if isinstance(value, dict):  # a copy for each name would grow exponentially with nesting
                value = {"$ref": self._define(value, f"{where}/additionalProperties")}
            listed = node.get("properties", {})
            # pydantic lists the keys of an IntEnum as numbers.
            spelled = [str(name) for name in names.values() if type(name) in (str, int)]
            node["properties"] = {name: listed.get(name, copy.copy(value)) for name in spelled}
            node["additionalProperties"] = False
        elif "properties" not in node and (pattern := _key_pattern(key)):
            node["patternProperties"] = {pattern: value}
            node["additionalProperties"] = False
        else:
            self._give_up("propertyNames", where)

    def _key_schema(self, schema: Any) -> Node:
        """Without what holds of any name."""
        if schema is False:
            return _NEVER
        nodes = unions.reachable(self._definitions, [schema])
        plain = [node for node in nodes if node.keys() != {"$ref"}]
        key = dict(plain[0]) if plain else dict(_NEVER)
        if key.get("type") == "string" or key.keys() & {"enum", "const"}:
            key.pop("type", None)
        if key.get("format") in patterns.ANNOTATING_FORMATS or "pattern" in key:
            key.pop("format", None)
        return key

    def _object(self, node: Node, where: str) -> None:
        if "patternProperties" in node:
            probe = {"type": "object", "patternProperties": dict.fromkeys(node["patternProperties"], True)}
            if problem := _problem(probe):
                self._give_up("patternProperties", where, problem)
                values = [*node.pop("patternProperties").values(), node.get("additionalProperties", True)]
                node["additionalProperties"] = {"anyOf": values}
        if node.keys() & _PROPERTY_COUNTS:
            outline = {"type": "object", "required": node.get("required", [])}
            outline |= {"additionalProperties": node.get("additionalProperties") is not False}
            for keyword in ("properties", "patternProperties"):
                outline[keyword] = dict.fromkeys(node.get(keyword, ()), True)
            counts = {keyword: node[keyword] for keyword in _PROPERTY_COUNTS if keyword in node}
            if "minProperties" in node and width.too_wide(outline | counts, {}):  # too slow even to try
                self._drop(node, "minProperties", where, _TOO_WIDE)
            self._keep_what_compiles(node, where, outline, _PROPERTY_COUNTS)

    def _format(self, node: Node, where: str) -> None:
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
            self._give_up("format", where, f"{name!r:.80} is not a known format")

    def _string(self, node: Node, where: str) -> None:
        if "string" not in unions.types(node):
            return
        outline: Node = {"type": "string"}
        if "pattern" in node and (conditions := self._split_pattern(node, where)):
            outline["allOf"] = conditions
            node["allOf"] = [*node.get("allOf", []), *conditions]
        if "pattern" in node and "format" in node:
            # A format is the vaguer of the two. zod's time has no zone, which the format needs.
            both = {"pattern": node["pattern"], "format": node["format"]}
            if _problem(outline | both).startswith(_UNSATISFIABLE):
                del node["format"]
        self._keep_what_compiles(node, where, outline, ("pattern", "format", "minLength", "maxLength"))

    def _split_pattern(self, node: Node, where: str) -> list[Node]:
        """Leaves the node a pattern that compiles or none, and returns what else its text must match."""
        if not _problem({"type": "string", "pattern": node["pattern"]}):
            return []
        if not patterns.is_balanced(node["pattern"]):
            raise SchemaError(f"is invalid: pattern at {where} has unbalanced parentheses")
        parts = patterns.conjuncts(node.pop("pattern"))
        loose = [patterns.without_assertions(part) for part in parts]
        for attempt in (parts, loose, loose[:1]):
            conditions = [{"pattern": part} for part in attempt]
            if not _problem({"type": "string", "allOf": conditions}):
                node["pattern"] = attempt[0]
                return conditions[1:]
            self._give_up("pattern", where, "it looks around or refers back, or is too complex")
        return []

    def _number(self, node: Node, where: str) -> None:
        if "number" not in unions.types(node):
            return
        if self._strict:  # such a bound is the range of a machine's type, and a narrower one keeps the values valid
            for keyword in node.keys() & _LOWER_BOUNDS:
                node[keyword] = max(node[keyword], -_LARGEST_BOUND)
            for keyword in node.keys() & _UPPER_BOUNDS:
                node[keyword] = min(node[keyword], _LARGEST_BOUND)
        outline = {"type": "integer" if node.get("type") == "integer" else "number"}
        self._keep_what_compiles(node, where, outline, (*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"))

    def _keep_what_compiles(self, node: Node, where: str, outline: Node, keywords: tuple[str, ...]) -> None:
        """Tries the node's `keywords` in `outline`, which is far cheaper to compile than the whole schema."""
        present = {keyword: node[keyword] for keyword in keywords if keyword in node}
        if not present or not _obstacle(outline | present):
            return
        for keyword, value in present.items():
            if problem := _obstacle(outline | {keyword: value}):
                self._drop(node, keyword, where, problem)
            else:
                outline = outline | {keyword: value}

    def _inline_impossible_definitions(self) -> None:
        """llguidance skips a property or a branch that allows no value, unless it gets there by a reference."""
        for node, _ in self._nodes():
            if "$ref" in node and referent(self._definitions, node) in (False, _NEVER):
                replace(node, _NEVER)

    def _simplify_wide(self, place: width.Place) -> None:
        """One object keeps its required properties. A union keeps only its types."""
        is_union = len(place.nodes) > 1
        culprits = place.schemas if is_union else place.nodes
        where = next(where for node, where in self._nodes() if node is culprits[0])
        keyword = next((name for name in (*_COMBINERS, "enum") if name in culprits[0]), "properties")
        self._give_up(keyword, where, _TOO_WIDE)
        for node in culprits:
            options = unions.alternatives(self._definitions, node)
            types = sorted({name for option in options for name in unions.types(option)})
            loose: Node = {"type": types[0] if len(types) == 1 else types}
            if not is_union and "properties" in node and "required" in node:
                listed = node["properties"]
                loose["properties"] = {name: listed[name] for name in listed if name in node["required"]}
                loose["required"] = node["required"]
            replace(node, loose if len(culprits) == 1 else {})  # many bare objects would be too wide again

    def _loosen_intersections(self) -> None:
        """What fails now depends on several nodes at once, so only the whole schema can show it."""
        intersections = [found for node, where in self._nodes() if (found := _intersection(node, where))]
        for intersection in intersections:
            replace(intersection.node, intersection.loose)
        if problem := _problem(self._schema()):
            raise SchemaError(f"cannot be used: {problem}")
        self._restore(intersections)

    def _restore(self, intersections: list[_Intersection]) -> None:
        """As many as compile, found by halving."""
        for intersection in intersections:
            replace(intersection.node, intersection.exact)
        problem = _problem(self._schema())
        if not problem:
            return
        for intersection in intersections:
            replace(intersection.node, intersection.loose)
        if len(intersections) == 1:
            keyword = intersections[0].keyword
            reason = "its branches may overlap" if problem.startswith("oneOf") else problem
            self._give_up(keyword, intersections[0].where, reason)
            return
        middle = len(intersections) // 2
        self._restore(intersections[:middle])
        self._restore(intersections[middle:])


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


def _key_pattern(key: Node) -> str | None:
    """One pattern that llguidance compiles, if that says all."""
    pattern: str | None = None
    if key.keys() == {"pattern"}:
        pattern = key["pattern"]
    elif key.keys() == {"format"}:
        pattern = patterns.FORMAT_PATTERNS.get(key["format"])
    elif key.keys() <= {"minLength", "maxLength"}:
        pattern = rf"^[\s\S]{{{key.get('minLength', 0)},{key.get('maxLength', '')}}}$"
    if pattern is None or _problem({"type": "object", "patternProperties": {pattern: True}}):
        return None
    return pattern


def _problem(schema: Node) -> str:
    """Why llguidance does not compile it, or nothing."""
    verdict = grammar_check.check(f"start: {grammars.json_rule(schema)}", is_ebnf=False)
    if verdict.ended_the_check:
        raise SchemaError(verdict.problem)
    return re.sub(r"^at \S+: failed to compile JSON schema: |:$", "", verdict.problem)


def _obstacle(schema: Node) -> str:
    """A part that allows no value is none, as llguidance leaves it out where it can."""
    problem = _problem(schema)
    return "" if problem.startswith(_UNSATISFIABLE) else problem
