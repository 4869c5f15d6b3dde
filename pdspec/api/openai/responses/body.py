"""The body of a Responses request."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from pdspec.api.conversation import MAX_TOOLS, MAX_TURNS, ConversationFields, ToolMode, ToolName, check_size
from pdspec.api.fields import Body, Count, JsonObject, Name, OutputSchema, SamplingFields, Source, Text
from pdspec.api.openai.chat_body import Function
from pdspec.api.openai.fields import FormatType, NamedSchema
from pdspec.api.openai.responses.items import Item, qualified_name
from pdspec.api.unions import ByType
from pdspec.core.errors import RequestError
from pdspec.text.conversation import Conversation, Syntax, Thinking, Tool, ToolChoice, Turn

_LOGPROBS = "message.output_text.logprobs"


class FunctionTool(Function):
    type: Literal["function"]


class FreeText(Body):
    type: Literal["text"]


class GrammarFormat(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: Source


class CustomTool(Body):
    type: Literal["custom"]
    name: ToolName
    description: Text | None = None
    format: Annotated[FreeText | GrammarFormat, ByType()] | None = None

    def tool(self) -> Tool:
        syntax = None
        if isinstance(self.format, GrammarFormat):
            syntax = Syntax(self.format.syntax, self.format.definition)
        return Tool.custom(self.name, self.description, syntax)


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: Annotated[list[Annotated[FunctionTool | CustomTool, ByType()]], Field(max_length=MAX_TOOLS, fail_fast=True)]


class NamedChoice(Body):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Annotated[NamedChoice, ByType()]], Field(max_length=MAX_TOOLS, fail_fast=True)]


class TextFormat(NamedSchema):
    type: FormatType = "text"
    name: Name = ""


class TextOptions(Body):
    format: TextFormat = TextFormat()
    verbosity: Name | None = None


class Reasoning(Body):
    effort: Name | None = None


_AnyTool = Annotated[FunctionTool | CustomTool | Namespace, ByType()]


class ResponsesBody(ConversationFields):
    input: Text | Annotated[list[Item], Field(max_length=MAX_TURNS, fail_fast=True)] = Field(default_factory=list)
    instructions: Text | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[_AnyTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Annotated[NamedChoice | AllowedTools, ByType()] | ToolMode = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[Name], Field(max_length=64, fail_fast=True)] = Field(default_factory=list)
    metadata: JsonObject = Field(default_factory=dict)
    store: bool = False  # the response says that it was not

    unsupported: ClassVar = SamplingFields.unsupported | {
        "n": (1,),
        "previous_response_id": (),
        "conversation": (),
        "background": (False,),
        "prompt": (),
        "context_management": (),
        "moderation": (),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }
    reasons: ClassVar = {
        "previous_response_id": "no response is stored, so send the earlier items in `input`",
        "conversation": "no conversation is stored, so send the earlier items in `input`",
        "background": "no response is stored",
        "prompt": "no prompt is stored",
        "top_logprobs": "/v1/chat/completions has logprobs",
    }

    def conversation(self) -> Conversation:
        if _LOGPROBS in self.include:
            raise RequestError("include", f"{_LOGPROBS} is not supported; {self.reasons['top_logprobs']}")
        turns = [Turn("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            turns.append(Turn("user", self.input))
        else:
            for index, item in enumerate(self.input):
                item.add_to(turns, f"input.{index}")
        if not turns:
            raise RequestError("input", "is empty")
        verbosity = self.text.verbosity
        return Conversation(
            turns=turns,
            tools=self._tools(),
            tool_choice=self._tool_choice(),
            thinking=Thinking.from_effort(self.reasoning.effort),
            template_variables={"verbosity": verbosity} if verbosity else {},
            field="input",
        )

    def token_limit(self) -> int | None:
        return self.max_output_tokens

    def output_schema(self) -> OutputSchema | None:
        return self.text.format.output_schema(self.text.format.type, "text.format")

    def each_tool(self) -> Iterator[tuple[Namespace | None, FunctionTool | CustomTool]]:
        for entry in self.tools:
            if isinstance(entry, Namespace):
                yield from ((entry, tool) for tool in entry.tools)
            else:
                yield None, entry

    def _tools(self) -> list[Tool]:
        tools = []
        for namespace, tool in self.each_tool():
            if namespace:
                description = "\n".join(filter(None, [namespace.description, tool.description]))
                name = qualified_name(namespace.name, tool.name)
                tool = tool.model_copy(update={"name": name, "description": description})
            tools.append(tool)
        if len(tools) > MAX_TOOLS:
            raise RequestError("tools", f"are {len(tools)} in all, and the limit is {MAX_TOOLS}")
        check_size(tools)
        return [tool.tool() for tool in tools]

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedChoice):
            return ToolChoice.named(qualified_name(choice.namespace, choice.name))
        if isinstance(choice, AllowedTools):
            names = tuple(qualified_name(tool.namespace, tool.name) for tool in choice.tools)
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, parallel=self.parallel_tool_calls)
