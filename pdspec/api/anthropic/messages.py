"""The messages of a request, and the turns of a conversation that each is."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from pdspec.api.conversation import MAX_TURNS, CallId
from pdspec.api.fields import Body, Name, Text
from pdspec.api.unions import ByType
from pdspec.text.conversation import Call, Turn, assistant_turn
from pdspec.text.images import Content, ImageSource, join_parts


class TextBlock(Body):
    type: Literal["text"]
    text: Text


TextBlocks = Annotated[list[Annotated[TextBlock, ByType()]], Field(max_length=MAX_TURNS, fail_fast=True)]


class Base64Source(Body):
    type: Literal["base64"]
    data: str


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ByType()]


def _content(blocks: Sequence[Body], field: str) -> Content:
    """Of the texts and images among `blocks`."""
    parts: list[str | ImageSource] = []
    for index, block in enumerate(blocks):
        if isinstance(block, TextBlock):
            parts.append(block.text)
        elif isinstance(block, ImageBlock):
            url = block.source.url if isinstance(block.source, UrlSource) else block.source.data
            parts.append(ImageSource(f"{field}.content.{index}", url))
    return join_parts(parts)


_ResultBlock = Annotated[TextBlock | ImageBlock, ByType()]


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
    content: Text | Annotated[list[_ResultBlock], Field(max_length=MAX_TURNS, fail_fast=True)] = ""
    is_error: bool = False

    def turn(self, field: str) -> Turn:
        text, images = Content(self.content) if isinstance(self.content, str) else _content(self.content, field)
        if self.is_error:  # templates have no field for it
            text = f"Error: {text}"
        return Turn("tool", text, call_id=self.tool_use_id, images=images)


_UserBlock = Annotated[TextBlock | ImageBlock | ToolResult, ByType()]


class UserMessage(Body):
    role: Literal["user", "system"]
    content: Text | Annotated[list[_UserBlock], Field(max_length=MAX_TURNS, fail_fast=True)]

    def add_to(self, turns: list[Turn], field: str) -> None:
        if isinstance(self.content, str):
            turns.append(Turn(self.role, self.content))
            return
        results = [
            block.turn(f"{field}.content.{index}")
            for index, block in enumerate(self.content)
            if isinstance(block, ToolResult)
        ]
        turns += results
        if not results or len(results) < len(self.content):
            text, images = _content(self.content, field)
            turns.append(Turn(self.role, text, images=images))


_AssistantBlock = Annotated[TextBlock | ThinkingBlock | ToolUse, ByType()]


class AssistantMessage(Body):
    role: Literal["assistant"]
    content: Text | Annotated[list[_AssistantBlock], Field(max_length=MAX_TURNS, fail_fast=True)]

    def add_to(self, turns: list[Turn], field: str) -> None:
        turn = assistant_turn(turns)
        if isinstance(self.content, str):
            turn.content += self.content
            return
        turn.content += "".join(block.text for block in self.content if isinstance(block, TextBlock))
        turn.calls += [Call(block.id, block.name, block.input) for block in self.content if isinstance(block, ToolUse)]
        if thought := "".join(block.thinking for block in self.content if isinstance(block, ThinkingBlock)):
            turn.reasoning = (turn.reasoning or "") + thought


Message = Annotated[UserMessage | AssistantMessage, ByType(key="role")]
