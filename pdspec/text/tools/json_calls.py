"""Tools: how each family of models writes a call, and the grammars that make a call certain or exact."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from pdspec.api import grammars
from pdspec.api.fields import Body, JsonObject, Text
from pdspec.text.tokenizer import Codec

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class Function(Body):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opener: str
    closer: str = ""
    arguments: str = "arguments"
    bare: bool = False  # whether a reply that starts with a JSON object is a call even without the opener

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self is MISTRAL else f"call_{secrets.token_hex(12)}"  # Mistral checks them


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("<|python_tag|>", arguments="parameters", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]")
_FORMATS = {"hermes": HERMES, "llama3": LLAMA3, "mistral": MISTRAL}


def tool_format(codec: Codec) -> ToolFormat:
    template = codec.template_source
    if codec.tool_format or not knows_tools(codec):
        return _FORMATS[codec.tool_format or "hermes"]
    if HERMES.opener in template:
        return HERMES
    return MISTRAL if MISTRAL.opener in template else LLAMA3 if "<|start_header_id|>" in template else HERMES


def knows_tools(codec: Codec) -> bool:
    return bool(re.search(r"\btools\b", codec.template_source))


def spell_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: the same conversation in plain turns, with Hermes's tags."""
    plain = []
    for message in messages:
        calls = [f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
        role, content = message["role"], "\n".join(filter(None, [message["content"], *calls]))
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        plain.append({"role": role, "content": content})
    if tools:
        listing = "\n".join(json.dumps(tool["function"]) for tool in tools)
        example = '<tool_call>\n{"name": "the_name", "arguments": {"a_parameter": "its value"}}\n</tool_call>'
        system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(
            0,
            {
                "role": "system",
                "content": f"{system}You can use these tools:\n{listing}\n\nTo use one, write:\n{example}",
            },
        )
    return plain


def required_grammar(functions: list[Function], many: bool) -> str:
    """A JSON list of calls, which needs nothing of the model's own format."""
    more = '(", " call)*' if many else ""
    return grammars.from_lark(f'start: "[" call {more} "]"\n{_call_rules(functions, "arguments")}', "tools")


def strict_grammar(functions: list[Function], many: bool, form: ToolFormat, codec: Codec) -> str:
    """Any text; but if the model begins a call, it follows its schema."""

    def marker(text: str) -> str:
        return f"<[{codec.added_tokens[text]}]>" if text in codec.added_tokens else json.dumps(text)

    opening = f"TEXT {marker(form.opener)}" if form.opener in codec.added_tokens else "opening"
    rules = [
        r"TEXT: /(.|\n)*/",
        f"opening[lazy]: TEXT {json.dumps(form.opener)}",
        _call_rules(functions, form.arguments),
    ]
    if form is HERMES:
        again = rf'("\n" {marker(form.opener)} "\n" call "\n" {marker(form.closer)})*' if many else ""
        start = rf'TEXT | {opening} "\n" call "\n" {marker(form.closer)} {again}'
    elif form is MISTRAL:
        again = '(", " call)*' if many else ""
        start = f'TEXT | {opening} " "? "[" call {again} "]"'
    else:
        start = rf"/[^{{\s<](.|\n)*/ | {marker(form.opener)}? call"
    return grammars.from_lark("\n".join([f"start: {start}", *rules]), "tools")


def _call_rules(functions: list[Function], key: str) -> str:
    rules = ["call: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    for index, function in enumerate(functions):
        schema = {"type": "object"} | (function.parameters or {"properties": {}, "additionalProperties": False})
        head = json.dumps(f'{{"name": "{function.name}", "{key}": ')
        rules += [f'call_{index}: {head} arguments_{index} "}}"', f"arguments_{index}: {grammars.json_rule(schema)}"]
    return "\n".join(rules)
