"""The grammars that make a tool call certain, or make it follow its schema."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pdspec.text import grammars
from pdspec.text.tools.base import CallSymbols, ToolFormat

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class ToolSchema(NamedTuple):
    name: str
    parameters: dict[str, Any] | None


def required_grammar(tools: Sequence[ToolSchema], parallel: bool) -> str:
    """A JSON list of calls, which needs nothing of the model's own format."""
    more = '(", " call)*' if parallel else ""
    rules = [f'start: "[" call {more} "]"', *_call_rules(tools, "arguments")]
    return grammars.from_lark("\n".join(rules), "tools")


def strict_grammar(
    tools: Sequence[ToolSchema],
    parallel: bool,
    tool_format: ToolFormat,
    added_tokens: Mapping[str, int],
) -> str:
    """Any text; but if the model begins a call, it follows its schema."""

    def symbol(marker: str) -> str:
        if marker in added_tokens:
            return f"<[{added_tokens[marker]}]>"
        return json.dumps(marker)

    opener = tool_format.opener
    # TEXT cannot match an added token, so it ends at one. It would run past an opener that is plain text.
    text_then_opener = f"TEXT {symbol(opener)}" if opener in added_tokens else "opening"
    symbols = CallSymbols(
        text="TEXT",
        text_then_opener=text_then_opener,
        opener=symbol(opener),
        closer=symbol(tool_format.closer),
        call="call",
    )
    rules = [
        f"start: {tool_format.strict_rule(symbols, parallel)}",
        r"TEXT: /(.|\n)*/",
        f"opening[lazy]: TEXT {json.dumps(opener)}",
        *_call_rules(tools, tool_format.arguments_key),
    ]
    return grammars.from_lark("\n".join(rules), "tools")


def _call_rules(tools: Sequence[ToolSchema], arguments_key: str) -> list[str]:
    rules = ["call: " + " | ".join(f"call_{index}" for index in range(len(tools)))]
    for index, tool in enumerate(tools):
        schema = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
        head = json.dumps(f'{{"name": "{tool.name}", "{arguments_key}": ')
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {grammars.json_rule(schema)}")
    return rules
