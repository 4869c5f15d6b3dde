"""The pieces from which a response's Lark grammar is put together. Each method returns an expression.

What needs llguidance is imported where it is used, since the flags list the tool formats on hosts without it.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pdspec.core.errors import RequestError
from pdspec.text.conversation import CUSTOM_INPUT, Tool

_SCHEMA_ALONE = re.compile(r"start: (%json .*)")


class Rules:
    text = "TEXT"  # any text, with no added token

    def __init__(self, added_tokens: Mapping[str, int], eos_token_ids: Sequence[int]) -> None:
        self.subgrammars: dict[str, str] = {}
        self._added_tokens = added_tokens
        self._eos_token_ids = eos_token_ids
        self._names: dict[tuple[str, str], str] = {}  # of each rule, by its attributes and its expression

    def source(self, start: str) -> str:
        rules = [f"{name}{attributes}: {expression}" for (attributes, expression), name in self._names.items()]
        return "\n".join([f"start: {start}", r"TEXT: /(.|\n)*/", *rules])

    def rule(self, expression: str, attributes: str = "") -> str:
        """A name for the expression, so that it is compiled once however often it is used."""
        return self._names.setdefault((attributes, expression), f"rule_{len(self._names)}")

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def embed(self, grammar: str) -> str:
        """A complete grammar, whose rules keep their own names."""
        if schema := _SCHEMA_ALONE.fullmatch(grammar):
            return self.rule(schema[1])
        name = f"grammar_{len(self.subgrammars)}"
        self.subgrammars[name] = grammar
        return self.rule(f"@{name}")

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def marker(self, text: str) -> str:
        """As the model writes it: as an added token, if it has one."""
        if text in self._added_tokens:
            return f"<[{self._added_tokens[text]}]>"
        return self.literal(text)

    def literal_then(self, text: str, marker: str) -> str:
        """A marker that is spelt out shares the text's lexeme, since the lexer never goes back."""
        if marker not in self._added_tokens:
            return self.literal(text + marker)
        if not text:
            return self.marker(marker)
        return f"{self.literal(text)} {self.marker(marker)}"

    def text_then(self, marker: str) -> str:
        """Any text, up to and including the first marker."""
        expression = f"{self.text} {self.marker(marker)}"
        if marker in self._added_tokens:
            return expression
        return self.rule(expression, "[lazy]")

    def tokens_then(self, marker: str, max_tokens: int | None) -> str:
        """As `text_then`. To limit the text's tokens, the marker must be an added token."""
        if max_tokens is None:
            return self.text_then(marker)
        return f"{self.token_except(marker)}{{0,{max_tokens}}} {self.marker(marker)}"

    def token_except(self, *markers: str) -> str:
        """Any one token but these added ones, and those that end the response."""
        ids = {*self._eos_token_ids, *(self._added_tokens[marker] for marker in markers)}
        if not ids:
            return "<[*]>"
        return self.rule(f"<[^{','.join(map(str, sorted(ids)))}]>")

    def json_value(self, schema: dict[str, Any]) -> str:
        from pdspec.text import grammars

        return self.rule(grammars.json_rule(schema))

    def json_list(self, item: str, several: bool) -> str:
        more = f'(", " {item})*' if several else ""
        return f'"[" {item} {more} "]"'

    def json_call(self, tools: Sequence[Tool], arguments_key: str = "arguments") -> str:
        """One call of any of the tools, as an object with a name and arguments."""
        calls = []
        for tool in tools:
            # The lexer takes the longest match and never goes back. So a call is cut as JSON content would be.
            head = ["{", '"name"', ": ", f'"{tool.name}"', ", ", f'"{arguments_key}"', ": "]
            calls.append(f'{" ".join(map(self.literal, head))} {self.json_arguments(tool)} "}}"')
        return self.one_of(calls)

    def json_arguments(self, tool: Tool) -> str:
        if not tool.syntax:
            assert tool.parameters
            return self.json_value(tool.parameters)

        from pdspec.text import grammars
        from pdspec.text.tools.escaping import escape_grammar

        field = "tools"
        source = tool.syntax.definition
        try:
            source = grammars.regex_rule(source) if tool.syntax.kind == "regex" else source
            escaped = escape_grammar(grammars.from_ebnf(source, field), field)
        except RequestError as error:
            raise RequestError(field, f"the grammar of the tool {tool.name}: {error.problem}") from None
        opening = self.literal(f'{{"{CUSTOM_INPUT}": "')
        closing = self.literal('"}')
        return f"{opening} {self.embed(escaped)} {closing}"
