"""The messages and tools of a chat request, and the form in which a chat template takes them."""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import Field

from pdspec.api.fields import Body, JsonObject, Name, Text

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


class ChosenFunction(Body):
    name: Name


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: ChosenFunction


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
        if isinstance(arguments, str):
            # Templates expect an object.
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | list[TextPart] = ""
    name: Name | None = None
    reasoning_content: Text | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: Name | None = None

    def for_template(self) -> dict[str, Any]:
        optional = {"name", "reasoning_content", "tool_call_id"}
        message = self.model_dump(include=optional, exclude_none=True)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        message["role"] = "system" if self.role == "developer" else self.role
        if isinstance(self.content, str):
            message["content"] = self.content
        else:
            message["content"] = "\n".join(part.text for part in self.content)
        return message
