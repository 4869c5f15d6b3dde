"""The one grammar of a chat response: a thought, and then tool calls or content."""

from pdspec.core.errors import RequestError
from pdspec.text import channels, grammars
from pdspec.text.channel_grammar import channels_rule
from pdspec.text.grammars import FieldGrammar
from pdspec.text.parser import Calls, ParserOptions, Thought
from pdspec.text.tokenizer import Tokenizer
from pdspec.text.tools.rules import Rules

_BREAK = r"/\n{1,2}/?"


def response_grammar(
    options: ParserOptions,
    content: FieldGrammar | None,
    max_thought_tokens: int | None,
    tokenizer: Tokenizer,
) -> FieldGrammar | None:
    may_think = options.thought is not Thought.NONE
    if not may_think:
        max_thought_tokens = None
    if max_thought_tokens is not None:
        _check_budget(options, tokenizer)
    if not options.constrained and max_thought_tokens is None:
        return None
    if content and not (may_think or options.tools or options.channels):
        return content

    field = "thinking"
    if options.constrained:
        field = "tools" if options.tools or not content else content.field
    rules = Rules(tokenizer.added_tokens, tokenizer.eos_token_ids)
    if options.channels:
        start = channels_rule(rules, options, content, max_thought_tokens)
    else:
        start = _answer(rules, options, content)
        if may_think:
            start = f"{_thought(rules, options, max_thought_tokens)} ({start})"
    return FieldGrammar(field, grammars.from_lark(rules.source(start), field, rules.subgrammars))


def _check_budget(options: ParserOptions, tokenizer: Tokenizer) -> None:
    opener = options.thought_format.opener
    closer = options.thought_format.closer
    if options.channels:
        opener = channels.CHANNEL
        closer = channels.END
    if not {opener, closer} <= tokenizer.added_tokens.keys():
        problem = f"has a budget that cannot be enforced, as this model has no single token for {closer}"
        raise RequestError("thinking", f"{problem}; use the type adaptive")


def _thought(rules: Rules, options: ParserOptions, max_tokens: int | None) -> str:
    thought_format = options.thought_format
    rest = f"{rules.tokens_then(thought_format.closer, max_tokens)} {_BREAK}"
    if options.thought is Thought.OPEN:
        return rest
    return f"({rules.marker(thought_format.opener)} {rest})?"


def _answer(rules: Rules, options: ParserOptions, content: FieldGrammar | None) -> str:
    if not options.constrained:  # only the thought has a limit
        return f"({rules.token_except(options.thought_format.opener)} {rules.token_except()}*)?"
    tool_format = options.tool_format
    if not tool_format:
        assert content
        return rules.embed(content.grammar)
    tools = list(options.tools.values())
    if options.calls is Calls.ONLY:
        return rules.json_list(rules.json_call(tools), options.parallel_calls)

    calls = f"({tool_format.calls_rule(rules, tools, options.parallel_calls)})"
    opener = f"({' | '.join(map(rules.marker, tool_format.openers))})"
    if tool_format.bare_calls:
        opener += "?"
    if content:
        return f"{rules.embed(content.grammar)} | {opener} {calls}"
    if tool_format.bare_calls:
        text_that_is_no_call = r"/[^{\s<](.|\n)*/"
        return f"{text_that_is_no_call} | {opener} {calls}"
    text_then_opener = " | ".join(map(rules.text_then, tool_format.openers))
    return f"{rules.text} | ({text_then_opener}) {calls}"
