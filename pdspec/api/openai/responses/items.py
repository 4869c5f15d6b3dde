"""The input items of a Responses request. Each adds itself to the turns of a conversation."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from pdspec.api.conversation import MAX_TURNS, CallId
from pdspec.api.fields import Body, Name, Text
from pdspec.api.unions import ByType
from pdspec.text.conversation import CUSTOM_INPUT, Call, Turn, assistant_turn


def qualified_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


class TextPart(Body):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: Text = Field(validation_alias=AliasChoices("text", "refusal"))


_Parts = Annotated[list[Annotated[TextPart, ByType()]], Field(max_length=MAX_TURNS, fail_fast=True)]


def _text(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | _Parts = ""

    def add_to(self, turns: list[Turn]) -> None:
        if self.role == "assistant":
            assistant_turn(turns).content += _text(self.content)
        else:
            turns.append(Turn("user" if self.role == "user" else "system", _text(self.content)))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)

    def add_to(self, turns: list[Turn]) -> None:
        """Another server's encrypted thought cannot be read, so it adds nothing."""
        if text := _text(self.content or self.summary):
            turn = assistant_turn(turns)
            turn.reasoning = (turn.reasoning or "") + text


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: CallId = ""
    namespace: Name | None = None
    name: Name
    arguments: Text = "{}"
    input: Text = ""

    def add_to(self, turns: list[Turn]) -> None:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
        assistant_turn(turns).calls.append(Call(self.call_id, qualified_name(self.namespace, self.name), arguments))


class OutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: CallId = ""
    output: Text | _Parts = ""

    def add_to(self, turns: list[Turn]) -> None:
        turns.append(Turn("tool", _text(self.output), call_id=self.call_id))


Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem, ByType(default="message")]
