"""The one grammar of a chat response: a thought, and then tool calls or content."""

from pdspec.core.errors import RequestError
from pdspec.text import grammars
from pdspec.text.grammars import FieldGrammar
from pdspec.text.parser import END_THINK, THINK, Calls, ParserOptions, Thought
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
    if max_thought_tokens is not None and not {THINK, END_THINK} <= tokenizer.added_tokens.keys():
        problem = f"has a budget that cannot be enforced, as this model has no single token for {END_THINK}"
        raise RequestError("thinking", f"{problem}; use the type adaptive")
    if not options.constrained and max_thought_tokens is None:
        return None
    if content and not may_think and not options.tools:
        return content

    rules = Rules(tokenizer.added_tokens, tokenizer.eos_token_ids)
    if options.constrained:
        field = "tools" if options.tools or not content else content.field
        start = _answer(rules, options, content)
    else:
        field = "thinking"
        start = f"({rules.token_except(THINK)} {rules.token_except()}*)?"
    if may_think:
        start = f"{_thought(rules, options.thought, max_thought_tokens)} ({start})"
    return FieldGrammar(field, grammars.from_lark(rules.source(start), field, rules.subgrammars))


def _thought(rules: Rules, thought: Thought, max_tokens: int | None) -> str:
    if max_tokens is None:
        rest = rules.text_then(END_THINK)
    else:
        rest = f"{rules.token_except(END_THINK)}{{0,{max_tokens}}} {rules.marker(END_THINK)}"
    if thought is Thought.OPEN:
        return f"{rest} {_BREAK}"
    return f"({rules.marker(THINK)} {rest} {_BREAK})?"


def _answer(rules: Rules, options: ParserOptions, content: FieldGrammar | None) -> str:
    tool_format = options.tool_format
    if not tool_format:
        assert content
        return rules.embed(content.grammar)
    tools = list(options.tools.values())
    if options.calls is Calls.ONLY:
        return rules.json_list(rules.json_call(tools), options.parallel_calls)

    calls = f"({tool_format.calls_rule(rules, tools, options.parallel_calls)})"
    opener = rules.marker(tool_format.opener)
    if tool_format.bare_calls:
        opener += "?"
    if content:
        return f"{rules.embed(content.grammar)} | {opener} {calls}"
    if tool_format.bare_calls:
        text_that_is_no_call = r"/[^{\s<](.|\n)*/"
        return f"{text_that_is_no_call} | {opener} {calls}"
    return f"{rules.text} | {rules.text_then(tool_format.opener)} {calls}"
