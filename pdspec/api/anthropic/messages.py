"""The messages of a request, and the turns of a conversation that each is."""

from typing import Annotated, Any, Literal

from pydantic import Field

from pdspec.api.conversation import MAX_TURNS, CallId
from pdspec.api.fields import Body, Name, Text
from pdspec.api.unions import ByType
from pdspec.text.conversation import Call, Turn, assistant_turn


class TextBlock(Body):
    type: Literal["text"]
    text: Text


TextBlocks = Annotated[list[Annotated[TextBlock, ByType()]], Field(max_length=MAX_TURNS, fail_fast=True)]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: CallId = ""
    name: Name
    input: dict[str, Any] = Field(default_factory=dict)


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: CallId = ""
    content: Text | TextBlocks = ""
    is_error: bool = False

    def turn(self) -> Turn:
        content = self.content
        if not isinstance(content, str):
            content = "\n".join(block.text for block in content)
        if self.is_error:  # templates have no field for it
            content = f"Error: {content}"
        return Turn("tool", content, call_id=self.tool_use_id)


class UserMessage(Body):
    role: Literal["user", "system"]
    content: (
        Text | Annotated[list[Annotated[TextBlock | ToolResult, ByType()]], Field(max_length=MAX_TURNS, fail_fast=True)]
    )

    def add_to(self, turns: list[Turn]) -> None:
        if isinstance(self.content, str):
            turns.append(Turn(self.role, self.content))
            return
        turns += [block.turn() for block in self.content if isinstance(block, ToolResult)]
        texts = [block.text for block in self.content if isinstance(block, TextBlock)]
        if texts or not self.content:
            turns.append(Turn(self.role, "\n".join(texts)))


_AssistantBlock = Annotated[TextBlock | ThinkingBlock | ToolUse, ByType()]


class AssistantMessage(Body):
    role: Literal["assistant"]
    content: Text | Annotated[list[_AssistantBlock], Field(max_length=MAX_TURNS, fail_fast=True)]

    def add_to(self, turns: list[Turn]) -> None:
        turn = assistant_turn(turns)
        if isinstance(self.content, str):
            turn.content += self.content
            return
        turn.content += "".join(block.text for block in self.content if isinstance(block, TextBlock))
        turn.calls += [Call(block.id, block.name, block.input) for block in self.content if isinstance(block, ToolUse)]
        if thought := "".join(block.thinking for block in self.content if isinstance(block, ThinkingBlock)):
            turn.reasoning = (turn.reasoning or "") + thought


Message = Annotated[UserMessage | AssistantMessage, ByType(key="role")]
