"""The one record of a conversation, which every chat dialect fills in. Equal records give equal tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pdspec.text.images import ImageSource

Role = Literal["system", "user", "assistant", "tool"]

# The one parameter of a custom tool, whose input is free text.
CUSTOM_INPUT = "input"


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str | dict[str, Any]  # a string is JSON, unless the model that wrote it went wrong


@dataclass(slots=True)
class Turn:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's turn answers
    name: str | None = None
    images: tuple[ImageSource, ...] = ()  # `content` marks their places; see images.join_parts


class Syntax(NamedTuple):
    """A language that a custom tool's input must be in."""

    kind: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    syntax: Syntax | None = None

    @classmethod
    def custom(cls, name: str, description: str | None, syntax: Syntax | None) -> "Tool":
        """Chat templates know only functions, so the model is shown one that takes a string."""
        text: dict[str, Any] = {"type": "string"}
        if syntax:
            text["description"] = f"Follows this {syntax.kind} grammar:\n{syntax.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        return cls(name, description, parameters, strict=syntax is not None, syntax=syntax)


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # of the tools that may be called; None for all
    parallel: bool = True

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        return cls("required", (name,), parallel=False)


@dataclass(frozen=True, slots=True)
class Thinking:
    enabled: bool | None = None  # None leaves it to the template
    effort: str | None = None
    max_tokens: int | None = None
    separate: bool = True  # otherwise the thought stays in the content, with its tags

    @classmethod
    def from_effort(cls, effort: str | None) -> "Thinking":
        return cls(effort != "none", effort) if effort else cls()


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    continue_final_turn: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    field: str = "messages"  # what the request calls its turns

    @property
    def images(self) -> tuple[ImageSource, ...]:
        return tuple(image for turn in self.turns for image in turn.images)


def assistant_turn(turns: list[Turn]) -> Turn:
    """The assistant's turn at the end, begun if need be. Some dialects send each part of one as an item."""
    if not turns or turns[-1].role != "assistant":
        turns.append(Turn("assistant"))
    return turns[-1]
