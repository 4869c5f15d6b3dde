"""The one grammar of a response in gpt-oss's channels: a thought, and then an answer or one call."""

from dataclasses import replace

from pdspec.text.channels import CHANNEL, CONSTRAIN, END, MESSAGE, START
from pdspec.text.grammars import FieldGrammar
from pdspec.text.parser import Calls, ParserOptions, Thought
from pdspec.text.tools.rules import Rules


def channels_rule(
    rules: Rules,
    options: ParserOptions,
    content: FieldGrammar | None,
    max_thought_tokens: int | None,
) -> str:
    answer = _answer(rules, options, content)
    if options.thought is Thought.NONE:
        return answer
    thought = f"{_header(rules, 'analysis')} {rules.tokens_then(END, max_thought_tokens)}"
    return f"({thought} {_next_message(rules)})? ({answer})"


def _answer(rules: Rules, options: ParserOptions, content: FieldGrammar | None) -> str:
    body = rules.embed(content.grammar) if content else rules.text
    final = body
    if not options.continues:
        # The model may announce JSON, as it does in a call.
        json_type = f'(" " {rules.marker(CONSTRAIN)} "json")?'
        final = f'{rules.marker(CHANNEL)} "final" {json_type} {rules.marker(MESSAGE)} {body}'
    if not options.tool_format:
        return final

    tools = list(options.tools.values())
    if not options.constrained:  # only the thought has a limit
        tools = [replace(tool, parameters={"type": "object"}) for tool in tools]
    # A call ends with a stop token, so a response has only one.
    call = rules.rule(options.tool_format.calls_rule(rules, tools, parallel=False))
    if options.continues:
        ending = rules.text_then(END) if options.calls is Calls.ANYWHERE else rules.marker(END)
        call = f"{ending} {_next_message(rules)} {call}"
    if options.calls is Calls.ONLY:
        return call
    if content or options.continues:
        return f"{final} | {call}"
    remark = f"{_header(rules, 'commentary')} {rules.text_then(END)} {_next_message(rules)}"
    return f"({remark})? ({final} | {call})"


def _header(rules: Rules, channel: str) -> str:
    return f"{rules.marker(CHANNEL)} {rules.literal(channel)} {rules.marker(MESSAGE)}"


def _next_message(rules: Rules) -> str:
    return f'{rules.marker(START)} "assistant"'
