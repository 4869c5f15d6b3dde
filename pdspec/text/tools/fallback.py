"""Tools for a model whose chat template has none: they are written into plain turns, in Hermes's format."""

import json
import re
from typing import Any

from pdspec.text.tools.formats import hermes

FALLBACK_FORMAT = hermes.FORMAT

_EXAMPLE_CALL = {"name": "the_name", "arguments": {"a_parameter": "its value"}}


def template_takes_tools(template: str) -> bool:
    return bool(re.search(r"\btools\b", template))


def inline_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same conversation, with only a role and content in each message."""
    turns = [_plain_turn(message) for message in messages]
    if not tools:
        return turns
    listing = "\n".join(json.dumps(tool["function"]) for tool in tools)
    system = f"You can use these tools:\n{listing}\n\nTo use one, write:\n{_tagged(_EXAMPLE_CALL)}"
    if turns[0]["role"] == "system":
        own_system = turns.pop(0)["content"]
        system = f"{own_system}\n\n{system}"
    return [{"role": "system", "content": system}, *turns]


def _plain_turn(message: dict[str, Any]) -> dict[str, Any]:
    calls = [_tagged(call["function"]) for call in message.get("tool_calls", ())]
    content = "\n".join(filter(None, [message["content"], *calls]))
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
    return {"role": message["role"], "content": content}


def _tagged(call: dict[str, Any]) -> str:
    return f"{FALLBACK_FORMAT.opener}\n{json.dumps(call)}\n{FALLBACK_FORMAT.closer}"
