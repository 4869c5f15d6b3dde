"""A schema that is being rewritten, and what becomes of a keyword that cannot be enforced."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pdspec.text import grammar_check
from pdspec.text.schemas.tree import REF_PREFIX, Node, SchemaError, walk

UNSATISFIABLE = "Unsatisfiable schema"


class Document:
    """Self-contained, and changed in place. Unless it is strict, it goes on allowing each value that it did."""

    def __init__(self, schema: Node, origins: dict[str, str], strict: bool) -> None:
        self.root = dict(schema)
        self.definitions: dict[str, Any] = self.root.pop("$defs", {})
        self._layout = self.root.pop("x-guidance", None)
        self.origins = origins
        self.strict = strict

    def schema(self) -> Node:
        extras = {"$defs": self.definitions, "x-guidance": self._layout}
        return self.root | {keyword: value for keyword, value in extras.items() if value}

    def nodes(self) -> Iterator[tuple[Node, str]]:
        """With their places in the user's schema. Definitions that the caller adds are visited too."""
        yield from walk(self.root)
        visited = 0
        while names := list(self.definitions)[visited:]:
            visited += len(names)
            for name in names:
                yield from walk(self.definitions[name], self.origins[name])

    def define(self, schema: Any, origin: str) -> str:
        name = str(len(self.definitions))  # the user's own have a hyphen
        self.definitions[name] = schema
        self.origins[name] = origin
        return REF_PREFIX + name

    def give_up(self, keyword: str, where: str, reason: str = "") -> None:
        if self.strict:
            detail = f" ({reason})" if reason else ""
            raise SchemaError(
                f"is strict, but {keyword} at {where} cannot be enforced{detail}. Remove it, or turn strict off"
            )

    def drop(self, node: Node, keyword: str, where: str, reason: str = "") -> None:
        self.give_up(keyword, where, reason)
        del node[keyword]

    def keep_what_compiles(self, node: Node, where: str, outline: Node, keywords: tuple[str, ...]) -> None:
        """Tries the node's `keywords` in `outline`, which is far cheaper to compile than the whole schema."""
        present = {keyword: node[keyword] for keyword in keywords if keyword in node}
        if not present or not _obstacle(outline | present):
            return
        for keyword, value in present.items():
            if problem := _obstacle(outline | {keyword: value}):
                self.drop(node, keyword, where, problem)
            else:
                outline = outline | {keyword: value}


def compile_problem(schema: Node) -> str:
    """Why llguidance does not compile it, or nothing."""
    verdict = grammar_check.check(f"start: %json {json.dumps(schema)}", is_ebnf=False)
    if verdict.ended_the_check:
        raise SchemaError(verdict.problem)
    return re.sub(r"^at \S+: failed to compile JSON schema: |:$", "", verdict.problem)


def _obstacle(schema: Node) -> str:
    """A part that allows no value is none, as llguidance leaves it out where it can."""
    problem = compile_problem(schema)
    return "" if problem.startswith(UNSATISFIABLE) else problem
