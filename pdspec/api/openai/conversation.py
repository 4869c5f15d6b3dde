"""A chat request's body, and how it becomes a prompt, a grammar, and what to look for in the response."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from pdspec.api.fields import MAX_SCHEMA_BYTES, Count, JsonObject, Name, SamplingFields, TopLogprobs
from pdspec.api.generation import PromptSpec, RequestOptions
from pdspec.api.openai.fields import OpenAiFields
from pdspec.api.openai.messages import Function, Message, NamedChoice, Tool
from pdspec.api.prompts import Prompt
from pdspec.core.errors import RequestError
from pdspec.text.chat import ChatPrompt, can_think, marker_tokens, render_chat
from pdspec.text.grammars import FieldGrammar
from pdspec.text.parser import ParserOptions
from pdspec.text.tokenizer import Tokenizer
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.call_grammars import ToolSchema, required_grammar, strict_grammar
from pdspec.text.tools.registry import choose_format

_MAX_TOOLS = 128


class ChatBody(OpenAiFields):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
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

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def limit(self) -> int | None:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return self.max_tokens


def prepare(body: ChatBody, tokenizer: Tokenizer) -> tuple[PromptSpec, ParserOptions]:
    """Slow for a long history or a large schema, so call it off the event loop."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    functions = _callable_functions(body)
    tool_format = choose_format(tokenizer.tool_format, tokenizer.template_source)
    grammar = _grammar(body, functions, tool_format, tokenizer)
    constrained = bool(grammar or body.grammar_fields())
    prompt = _render(body, tokenizer, constrained)

    may_think = body.separate_reasoning and not constrained and can_think(tokenizer)
    may_call = bool(functions) and body.response_format.type == "text"
    parser_options = ParserOptions(
        may_think=may_think,
        starts_in_thought=may_think and prompt.opens_thought,
        tool_format=tool_format if may_call else None,
        tool_names={function.name for function in functions},
        only_calls=body.requires_call,
        max_calls=None if body.parallel_tool_calls else 1,
    )
    options = RequestOptions(
        body.limit,
        seed=body.seed,
        cache_salt=body.salt,
        top_logprobs=body.top_logprobs if body.logprobs else None,
        grammar=grammar,
        markers=marker_tokens(tokenizer, parser_options),
    )
    spec = PromptSpec(Prompt(prompt.text, "messages", chat=True), body, options)
    return spec, parser_options


def _callable_functions(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    if sum(len(function.model_dump_json()) for function in functions) > MAX_SCHEMA_BYTES:
        raise RequestError("tools", f"are over the limit of {MAX_SCHEMA_BYTES} bytes")
    if body.tool_choice == "none":
        return []
    if isinstance(body.tool_choice, NamedChoice):
        name = body.tool_choice.function.name
        functions = [function for function in functions if function.name == name][:1]
    if body.requires_call and not functions:
        raise RequestError("tool_choice", "asks for a call, but `tools` has no such function")
    return functions


def _grammar(
    body: ChatBody,
    functions: list[Function],
    tool_format: ToolFormat,
    tokenizer: Tokenizer,
) -> FieldGrammar | None:
    if grammar := body.response_format.grammar():
        if body.requires_call:
            raise RequestError("response_format", "cannot be used where tool_choice requires a call")
        return grammar
    tools = [ToolSchema(function.name, function.parameters) for function in functions]
    if body.requires_call:
        parallel = body.parallel_tool_calls and body.tool_choice == "required"
        return FieldGrammar("tool_choice", required_grammar(tools, parallel))
    if any(function.strict for function in functions):
        strict = strict_grammar(tools, body.parallel_tool_calls, tool_format, tokenizer.added_tokens)
        return FieldGrammar("tools", strict)
    return None


def _render(body: ChatBody, tokenizer: Tokenizer, constrained: bool) -> ChatPrompt:
    messages = [message.for_template() for message in body.messages]
    tools = []
    if body.tool_choice != "none":
        tools = [tool.for_template() for tool in body.tools]
    variables: dict[str, Any] = {"add_generation_prompt": body.add_generation_prompt}
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    variables |= body.chat_template_kwargs
    if body.reasoning_effort == "none":
        variables["enable_thinking"] = False
    return render_chat(tokenizer, messages, tools, variables, constrained)
