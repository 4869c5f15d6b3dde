"""The body of a Messages request."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from pdspec.api.anthropic.messages import Message, TextBlocks
from pdspec.api.conversation import MAX_TOOLS, MAX_TURNS, ConversationFields, ToolName, check_size
from pdspec.api.fields import Body, Count, JsonObject, Name, OutputSchema, SamplingFields, Stops, Text
from pdspec.api.unions import ByType
from pdspec.core.errors import RequestError
from pdspec.text.conversation import Conversation, Thinking, Tool, ToolChoice, Turn

# Claude Code sends such a system block for Anthropic's own use. It differs in each request, so nothing would be cached.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: JsonObject | None = None
    strict: bool = False


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def tool_choice(self) -> ToolChoice:
        if self.type == "tool":
            if not self.name:
                raise RequestError("tool_choice.name", "is needed where the type is tool")
            return ToolChoice.named(self.name)
        parallel = not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    display: Name | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Name | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    user_id: Annotated[Text, Field(max_length=1024)] | None = None


class ThoughtEdit(Body):
    """Asks for old thoughts to be dropped, which is the chat template's to do."""

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Body):
    edits: Annotated[list[Annotated[ThoughtEdit, ByType()]], Field(fail_fast=True)] = Field(default_factory=list)


_Tool = Annotated[CustomTool, ByType(default="custom")]


class MessagesBody(ConversationFields):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_TURNS, fail_fast=True)]
    system: Text | TextBlocks = ""
    max_tokens: Count | None = None
    stop: Stops = Field(default=[], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Choice = Choice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    metadata: Metadata = Metadata()
    context_management: ContextManagement | None = None

    unsupported: ClassVar = SamplingFields.unsupported | {
        "n": (1,),
        "container": (),
        "mcp_servers": (),
        "compaction": (),
        "thread": (),
    }

    def conversation(self) -> Conversation:
        system = self.system
        if not isinstance(system, str):
            system = "\n".join(block.text for block in system if not block.text.startswith(_BILLING_BLOCK))
        turns = [Turn("system", system)] if system else []
        for index, message in enumerate(self.messages):
            message.add_to(turns, f"messages.{index}")
        final = turns[-1]
        if final == Turn("assistant") and len(turns) > 1:  # there is nothing to continue
            turns.pop()
        check_size(self.tools)
        return Conversation(
            turns=turns,
            tools=[Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=self.tool_choice.tool_choice(),
            thinking=self._thinking(),
            continue_final_turn=turns[-1].role == "assistant" and not final.calls,
        )

    def token_limit(self) -> int | None:
        return self.max_tokens

    def output_schema(self) -> OutputSchema | None:
        if self.output_config.format:
            return OutputSchema("output_config.format", self.output_config.format.definition, strict=True)
        if self.output_format:
            return OutputSchema("output_format", self.output_format.definition, strict=True)
        return None

    def _thinking(self) -> Thinking:
        effort = self.output_config.effort
        if not self.thinking:
            return Thinking(effort=effort)
        budget = self.thinking.budget_tokens
        # A budget costs a grammar. One that leaves no room for an answer changes nothing that max_tokens does not.
        if budget and self.max_tokens is not None and budget + 1 >= self.max_tokens:
            budget = None
        return Thinking(self.thinking.type != "disabled", effort, budget)
