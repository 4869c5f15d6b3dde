"""From a conversation to its prompt, its grammar, and what to look for in the response."""

from dataclasses import dataclass, replace

from pdspec.core.errors import RequestError
from pdspec.text import channels, chat_prompt, schemas
from pdspec.text.conversation import Conversation, Tool
from pdspec.text.grammars import FieldGrammar
from pdspec.text.parser import Calls, ParserOptions, Thought
from pdspec.text.response_grammar import response_grammar
from pdspec.text.thoughts import ThoughtFormat, choose_thought_format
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
    tool_format = choose_format(tokenizer.tool_format, tokenizer.template_source, tokenizer.added_tokens)
    thought_format = choose_thought_format(tokenizer.template_source)
    choice = conversation.tool_choice
    thinking = conversation.thinking
    tools = _callable_tools(conversation)
    constrained = choice.mode == "required" or content is not None or any(tool.strict for tool in tools)
    if constrained:
        tools = list(map(_enforceable, tools))
    adapted = tool_format.adapt(conversation)
    if tool_format.channels:
        prompt, thought = _render_channels(adapted, tokenizer, tool_format)
    else:
        prompt, thought = _render(adapted, tokenizer, tool_format, thought_format, constrained)

    calls = Calls.ANYWHERE
    if choice.mode == "required":
        calls = Calls.ONLY
    elif content:
        calls = Calls.OR_CONTENT
    options = ParserOptions(
        thought=thought,
        thought_format=thought_format,
        separate_thought=thinking.separate,
        channels=tool_format.channels,
        continues=conversation.continue_final_turn,
        tool_format=tool_format if tools else None,
        tools={tool.name: tool for tool in tools},
        calls=calls,
        parallel_calls=choice.parallel,
        first_call_index=tool_format.first_call_index(conversation),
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
    thought_format: ThoughtFormat,
    constrained: bool,
) -> tuple[str, Thought]:
    """A grammar holds from the first token, unless the request turns thinking on."""
    opener = thought_format.opener
    closer = thought_format.closer
    may_think = opener in tokenizer.template_source or opener in tokenizer.added_tokens
    forbids_thought = constrained and not conversation.thinking.enabled
    if forbids_thought:
        conversation = replace(conversation, thinking=replace(conversation.thinking, enabled=False))
    prompt = chat_prompt.render(conversation, tokenizer, tool_format)

    begun = conversation.turns[-1].content if conversation.continue_final_turn else ""
    is_open = prompt.rstrip().endswith(opener) or (begun.lstrip().startswith(opener) and closer not in begun)
    if is_open and forbids_thought:
        return f"{prompt}\n{closer}\n\n", Thought.NONE
    if may_think and is_open:
        return prompt, Thought.OPEN
    if may_think and not forbids_thought and not begun:
        if constrained or conversation.thinking.max_tokens is not None:
            prompt += thought_format.lead  # a grammar looks for the thought at the first token
        return prompt, Thought.POSSIBLE
    return prompt, Thought.NONE


def _render_channels(conversation: Conversation, tokenizer: Tokenizer, tool_format: ToolFormat) -> tuple[str, Thought]:
    """Such a model was trained always to think. So it does even under a grammar, unless the request turns that off."""
    prompt = chat_prompt.render(conversation, tokenizer, tool_format)
    if conversation.continue_final_turn:
        return prompt, Thought.NONE
    if conversation.thinking.enabled is not False:
        return prompt, Thought.POSSIBLE
    if prompt.endswith(channels.ASSISTANT):
        prompt += channels.EMPTY_THOUGHT
    return prompt, Thought.NONE
