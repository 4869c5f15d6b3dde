"""The input items of a Responses request. Each adds itself to the turns of a conversation."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from pdspec.api.conversation import MAX_TURNS, CallId, ImageDetail
from pdspec.api.fields import Body, Name, Text
from pdspec.api.unions import ByType
from pdspec.core.errors import RequestError
from pdspec.text.conversation import CUSTOM_INPUT, Call, Turn, assistant_turn
from pdspec.text.images import Content, ImageSource, join_parts


def qualified_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


class TextPart(Body):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: Text = Field(validation_alias=AliasChoices("text", "refusal"))


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str = ""
    detail: ImageDetail = "auto"

    def source(self, field: str) -> ImageSource:
        if not self.image_url:
            raise RequestError(field, "needs an image_url, as no file is stored")
        return ImageSource(field, self.image_url, self.detail == "low")


_TextParts = Annotated[list[Annotated[TextPart, ByType()]], Field(max_length=MAX_TURNS, fail_fast=True)]
_Parts = Annotated[list[Annotated[TextPart | ImagePart, ByType()]], Field(max_length=MAX_TURNS, fail_fast=True)]


def _content(content: str | list[TextPart | ImagePart], field: str) -> Content:
    if isinstance(content, str):
        return Content(content)
    return join_parts(
        part.source(f"{field}.{index}") if isinstance(part, ImagePart) else part.text
        for index, part in enumerate(content)
    )


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | _Parts = ""

    def add_to(self, turns: list[Turn], field: str) -> None:
        text, images = _content(self.content, f"{field}.content")
        if self.role == "assistant":
            turn = assistant_turn(turns)
            turn.content += text
            turn.images += images
        else:
            turns.append(Turn("user" if self.role == "user" else "system", text, images=images))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: _TextParts = Field(default_factory=list)
    summary: _TextParts = Field(default_factory=list)

    def add_to(self, turns: list[Turn], field: str) -> None:
        """Another server's encrypted thought cannot be read, so it adds nothing."""
        if text := "\n".join(part.text for part in self.content or self.summary):
            turn = assistant_turn(turns)
            turn.reasoning = (turn.reasoning or "") + text


class CallItem(Body):
    type: Literal["function_call", "custom_tool_call"]
    call_id: CallId = ""
    namespace: Name | None = None
    name: Name
    arguments: Text = "{}"
    input: Text = ""

    def add_to(self, turns: list[Turn], field: str) -> None:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_INPUT: self.input}
        assistant_turn(turns).calls.append(Call(self.call_id, qualified_name(self.namespace, self.name), arguments))


class OutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: CallId = ""
    output: Text | _Parts = ""

    def add_to(self, turns: list[Turn], field: str) -> None:
        text, images = _content(self.output, f"{field}.output")
        turns.append(Turn("tool", text, call_id=self.call_id, images=images))


Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem, ByType(default="message")]
