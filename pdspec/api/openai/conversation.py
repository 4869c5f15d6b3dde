"""A chat request: its body, and how that becomes a prompt, a grammar, and what to look for in the reply."""

import contextlib
import json
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from pdspec.api.fields import MAX_SCHEMA_BYTES, Alternatives, Body, Count, JsonObject, Name, SamplingFields, Text
from pdspec.api.openai.writer import Options
from pdspec.core.errors import RequestError
from pdspec.text.parts import END_THINK, THINK, Expected
from pdspec.text.tokenizer import Codec
from pdspec.text.tools.json_calls import (
    Function,
    Tool,
    knows_tools,
    required_grammar,
    spell_out,
    strict_grammar,
    tool_format,
)

_MAX_TOOLS = 128


class TextPart(Body):
    type: Literal["text"]
    text: Text


class Invocation(Body):
    name: Name
    arguments: Text | JsonObject = "{}"


class ToolCall(Body):
    id: Name = ""
    function: Invocation

    def for_template(self) -> dict[str, Any]:
        arguments = self.function.arguments
        with contextlib.suppress(ValueError, RecursionError):  # templates expect an object
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | list[TextPart] = ""
    name: Name | None = None
    reasoning_content: Text | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: Name | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        message = self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message | {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChosenFunction(Body):
    name: Name


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: ChosenFunction


class ChatBody(Options):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=_MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    reasoning_effort: Name | None = None
    separate_reasoning: bool = True
    add_generation_prompt: bool = True

    unsupported: ClassVar = SamplingFields.unsupported | {
        "functions": (),
        "continue_final_message": (False,),
        "echo": (False,),
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "chat_template": (),
    }


@dataclass(frozen=True, slots=True)
class Conversation:
    prompt: str
    grammar: tuple[str, str] | None
    expected: Expected
    markers: frozenset[int]


def prepare(body: ChatBody, codec: Codec) -> Conversation:
    """Slow for a long history or a large schema, so call it off the event loop."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    functions, form = _callable(body), tool_format(codec)
    required = bool(functions) and body.tool_choice != "auto"
    grammar = body.response_format.grammar()
    if required and grammar:
        raise RequestError("response_format", "cannot be used where tool_choice requires a call")
    if required:
        grammar = (
            "tool_choice",
            required_grammar(functions, body.parallel_tool_calls and body.tool_choice == "required"),
        )
    elif not grammar and any(function.strict for function in functions):
        grammar = "tools", strict_grammar(functions, body.parallel_tool_calls, form, codec)

    # A grammar holds from the first token, so it leaves no room for a thought.
    constrained = bool(grammar) or any(given is not None for given in (body.json_schema, body.regex, body.ebnf))
    prompt = _render(body, codec, thinks=not constrained and body.reasoning_effort != "none")
    thinking = prompt.rstrip().endswith(THINK)
    if thinking and constrained:
        prompt, thinking = f"{prompt}\n{END_THINK}\n\n", False
    may_think = (
        body.separate_reasoning and not constrained and (THINK in codec.template_source or THINK in codec.added_tokens)
    )
    parsed = form if functions and body.response_format.type == "text" else None
    most = 1 << 30 if body.parallel_tool_calls else 1
    expected = Expected(may_think, may_think and thinking, parsed, {f.name for f in functions}, required, most)
    sought = [THINK, END_THINK] * may_think + ([form.opener, form.closer] if parsed else [])
    return Conversation(prompt, grammar, expected, frozenset(codec.added_tokens.get(text, -1) for text in sought))


def _callable(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if sum(len(function.model_dump_json()) for function in functions) > MAX_SCHEMA_BYTES:
        raise RequestError("tools", f"are over the limit of {MAX_SCHEMA_BYTES} bytes")
    if isinstance(choice, NamedChoice):
        functions = [function for function in functions if function.name == choice.function.name][:1]
    if not functions and choice not in ("auto", "none"):
        raise RequestError("tool_choice", "asks for a call, but `tools` has no such function")
    return [] if choice == "none" else functions


def _render(body: ChatBody, codec: Codec, thinks: bool) -> str:
    messages = [message.for_template() for message in body.messages]
    offered = [tool.for_template() for tool in body.tools if body.tool_choice != "none"]
    variables: dict[str, Any] = {"add_generation_prompt": body.add_generation_prompt}
    if not knows_tools(codec):
        messages = spell_out(messages, offered)
    elif offered:
        variables["tools"] = offered
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    prompt = codec.render(
        messages, **variables | body.chat_template_kwargs | ({} if thinks else {"enable_thinking": False})
    )
    try:
        prompt.encode()
    except UnicodeEncodeError:  # from an escape inside a tool call's arguments
        raise RequestError("messages", "hold a lone surrogate, which is not valid text") from None
    return prompt
