"""The body of a chat request."""

import json
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from pdspec.api.conversation import (
    MAX_TOOLS,
    MAX_TURNS,
    CallId,
    ConversationFields,
    ImageDetail,
    ToolMode,
    ToolName,
    check_size,
)
from pdspec.api.fields import Body, Count, JsonObject, Name, SamplingFields, Text, TopLogprobs
from pdspec.api.openai.fields import OpenAiFields
from pdspec.api.unions import ByType
from pdspec.core.errors import RequestError
from pdspec.text.conversation import Call, Conversation, Role, Thinking, Tool, ToolChoice, Turn
from pdspec.text.images import ImageSource, join_parts

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")


class Function(Body):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChosenFunction(Body):
    name: Name


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: ChosenFunction


class TextPart(Body):
    """All types but the first come from histories that other servers wrote."""

    type: Literal["text", "input_text", "output_text", "refusal", "thinking", "reasoning", "redacted_thinking"]
    text: Text = Field(default="", validation_alias=AliasChoices("text", "refusal", "thinking", "reasoning"))


class ImageUrl(Body):
    url: str
    detail: ImageDetail = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str

    def source(self, field: str) -> ImageSource:
        if isinstance(self.image_url, str):
            return ImageSource(field, self.image_url)
        return ImageSource(field, self.image_url.url, self.image_url.detail == "low")


_Parts = Annotated[list[Annotated[TextPart | ImagePart, ByType()]], Field(max_length=MAX_TURNS, fail_fast=True)]


class Invocation(Body):
    name: Name
    arguments: Text | JsonObject = "{}"


class ToolCall(Body):
    id: CallId = ""
    function: Invocation


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text | _Parts | JsonObject = ""
    name: Name | None = None
    reasoning_content: Text | None = None
    reasoning: Text | JsonObject | None = None  # as vLLM and OpenRouter name it
    refusal: Text = ""
    tool_calls: Annotated[list[ToolCall], Field(max_length=MAX_TURNS, fail_fast=True)] = Field(default_factory=list)
    function_call: Invocation | None = None
    tool_call_id: CallId | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if isinstance(self.content, dict) and _ROLES[self.role] != "tool":
            raise ValueError("only a tool's content can be an object")
        return self

    def turn(self, field: str) -> Turn:
        reasoning = self.reasoning_content
        if reasoning is None and isinstance(self.reasoning, str):
            reasoning = self.reasoning
        content = self.content
        images: tuple[ImageSource, ...] = ()
        if isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False)
        elif isinstance(content, list):
            thoughts = [part.text for part in content if isinstance(part, TextPart) and part.type in _THOUGHT_PARTS]
            reasoning = "".join(thoughts) or reasoning
            content, images = join_parts(
                part.source(f"{field}.content.{index}") if isinstance(part, ImagePart) else part.text
                for index, part in enumerate(content)
                if part.type not in _THOUGHT_PARTS
            )
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        if self.function_call and not calls:
            calls = [Call("", self.function_call.name, self.function_call.arguments)]
        return Turn(_ROLES[self.role], content or self.refusal, reasoning, calls, self.tool_call_id, self.name, images)


class ChatBody(OpenAiFields, ConversationFields):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_TURNS, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: ToolMode | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    separate_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    unsupported: ClassVar = SamplingFields.unsupported | {
        "functions": (),
        "echo": (False,),
        "audio": (),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "web_search_options": (),
        "chat_template": (),
        "prompt_logprobs": (),
        "documents": (),
    }

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message", "cannot be used together with add_generation_prompt")
        functions = [tool.function for tool in self.tools]
        check_size(functions)
        return Conversation(
            turns=[message.turn(f"messages.{index}") for index, message in enumerate(self.messages)],
            tools=[function.tool() for function in functions],
            tool_choice=self._tool_choice(),
            thinking=replace(Thinking.from_effort(self.reasoning_effort), separate=self.separate_reasoning),
            continue_final_turn=self.continue_final_message,
            template_variables={"add_generation_prompt": self.add_generation_prompt is not False},
        )

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return self.top_logprobs if self.logprobs else None

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, NamedChoice):
            return ToolChoice.named(self.tool_choice.function.name)
        return ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)
