"""From a conversation to its prompt, its grammar, and what to look for in the response."""

from dataclasses import dataclass, replace

from pdspec.core.errors import RequestError
from pdspec.text import chat_prompt, schemas
from pdspec.text.conversation import Conversation, Tool
from pdspec.text.grammars import FieldGrammar
from pdspec.text.parser import END_THINK, THINK, Calls, ParserOptions, Thought
from pdspec.text.response_grammar import response_grammar
from pdspec.text.tokenizer import Tokenizer
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.registry import choose_format

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Chat:
    prompt: str
    grammar: FieldGrammar | None
    parser_options: ParserOptions


def prepare(conversation: Conversation, content: FieldGrammar | None, tokenizer: Tokenizer) -> Chat:
    """`content` is the grammar of the response's content. Slow for a long history or a large schema."""
    tool_format = choose_format(tokenizer.tool_format, tokenizer.template_source)
    choice = conversation.tool_choice
    thinking = conversation.thinking
    tools = _callable_tools(conversation)
    constrained = choice.mode == "required" or content is not None or any(tool.strict for tool in tools)
    if constrained:
        tools = list(map(_enforceable, tools))
    prompt, thought = _render(conversation, tokenizer, tool_format, constrained)

    calls = Calls.ANYWHERE
    if choice.mode == "required":
        calls = Calls.ONLY
    elif content:
        calls = Calls.OR_CONTENT
    options = ParserOptions(
        thought=thought,
        separate_thought=thinking.separate,
        tool_format=tool_format if tools else None,
        tools={tool.name: tool for tool in tools},
        calls=calls,
        parallel_calls=choice.parallel,
        constrained=constrained,
    )
    return Chat(prompt, response_grammar(options, content, thinking.max_tokens, tokenizer), options)


def _callable_tools(conversation: Conversation) -> list[Tool]:
    choice = conversation.tool_choice
    if choice.mode == "none":
        return []
    by_name = {tool.name: tool for tool in reversed(conversation.tools)}  # of two with one name, the first
    names = choice.names
    if names is None:
        names = tuple(tool.name for tool in conversation.tools)
    for name in names:
        if name not in by_name:
            raise RequestError("tool_choice", f"names {name}, but `tools` has no such tool")
    if choice.mode == "required" and not names:
        raise RequestError("tool_choice", "asks for a call, but `tools` is empty")
    return [by_name[name] for name in dict.fromkeys(names)]


def _enforceable(tool: Tool) -> Tool:
    schema = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
    return replace(tool, parameters=schemas.enforceable(schema, tool.strict, "tools", f"the tool {tool.name}"))


def _render(
    conversation: Conversation,
    tokenizer: Tokenizer,
    tool_format: ToolFormat,
    constrained: bool,
) -> tuple[str, Thought]:
    """A grammar holds from the first token, unless the request turns thinking on."""
    may_think = THINK in tokenizer.template_source or THINK in tokenizer.added_tokens
    forbids_thought = constrained and not conversation.thinking.enabled
    if forbids_thought:
        conversation = replace(conversation, thinking=replace(conversation.thinking, enabled=False))
    prompt = chat_prompt.render(conversation, tokenizer, tool_format)

    begun = conversation.turns[-1].content if conversation.continue_final_turn else ""
    is_open = prompt.rstrip().endswith(THINK) or (begun.lstrip().startswith(THINK) and END_THINK not in begun)
    if is_open and forbids_thought:
        return f"{prompt}\n{END_THINK}\n\n", Thought.NONE
    if may_think and is_open:
        return prompt, Thought.OPEN
    if may_think and not forbids_thought and not begun:
        return prompt, Thought.POSSIBLE
    return prompt, Thought.NONE
