"""Renders a conversation as a prompt, and says how to parse the response. No dialect's body appears here."""

from dataclasses import dataclass
from typing import Any

from pdspec.core.errors import RequestError
from pdspec.text.parser import END_THINK, THINK, ParserOptions
from pdspec.text.tokenizer import Tokenizer
from pdspec.text.tools.fallback import inline_tools, template_takes_tools


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    text: str
    opens_thought: bool  # the template has ended it with <think>


def render_chat(
    tokenizer: Tokenizer,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]],
    variables: dict[str, Any],
    constrained: bool,
) -> ChatPrompt:
    """Messages and tools are in the form that chat templates take.

    A grammar holds from the first token, so the prompt of a `constrained` response leaves no room for a thought.
    """
    if not template_takes_tools(tokenizer.template_source):
        messages = inline_tools(messages, tools)
    elif tools:
        variables = {"tools": tools} | variables
    if constrained:
        variables = variables | {"enable_thinking": False}

    text = tokenizer.render(messages, **variables)
    try:
        text.encode()
    except UnicodeEncodeError:
        # It can come from an escape inside a tool call's arguments.
        raise RequestError("messages", "hold a lone surrogate, which is not valid text") from None

    opens_thought = text.rstrip().endswith(THINK)
    if opens_thought and constrained:
        return ChatPrompt(f"{text}\n{END_THINK}\n\n", opens_thought=False)
    return ChatPrompt(text, opens_thought)


def can_think(tokenizer: Tokenizer) -> bool:
    return THINK in tokenizer.template_source or THINK in tokenizer.added_tokens


def marker_tokens(tokenizer: Tokenizer, options: ParserOptions) -> frozenset[int]:
    """The added tokens that the detokeniser must keep for the parser to find."""
    added = tokenizer.added_tokens
    return frozenset(added[marker] for marker in options.markers if marker in added)
