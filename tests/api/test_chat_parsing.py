"""Reasoning, content and tool calls, however the response's tokens are grouped into steps."""

import itertools
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdspec.api.openai import conversation
from pdspec.api.openai.chat import ChatWriter
from pdspec.core.messages import Tokens
from pdspec.core.request import Logprob, Request, Sampling
from pdspec.core.step import Tree
from pdspec.core.worker import TextAssets
from pdspec.sampling.constraint import Grammars
from pdspec.text.detokenizer import Detokenizer, TextOptions
from pdspec.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, byte_tokenizer

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {"x": {"type": "string"}}}}}
    for name in "fg"
]
TEMPLATES = {
    "hermes": "{{ tools }}<think><tool_call>",
    "llama3": "{{ tools }}<|start_header_id|>",
    "mistral": "{{ tools }}[TOOL_CALLS]",
}


def make_text(format_name):
    tokenizer = byte_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return TextAssets(tokenizer.to_str(), TEMPLATES[format_name] + "{{ tail }}", "{}", (EOS,), "{}")


TOKENIZERS = {format_name: Tokenizer(make_text(format_name)) for format_name in TEMPLATES}


def choices(format_name, steps, **options):
    """The choice of each chunk, or of the full response, for tokens that come in these steps."""
    tokenizer = TOKENIZERS[format_name]
    body = conversation.ChatBody(messages=[{"role": "user"}], tools=TOOLS, logprobs=True, **options)
    spec, parser_options = conversation.prepare(body, tokenizer)
    request = Request((0,), 1, Sampling(9999, stop_token_ids=(EOS,)))
    text_options = TextOptions(("STOP",), markers=spec.options.markers)
    detokenizer = Detokenizer(request, text_options, tokenizer)
    model = SimpleNamespace(tokenizer=tokenizer, name="")
    live = SimpleNamespace(id="", model=model, detokenizers=[detokenizer])
    writer = ChatWriter(body, live, parser_options)
    for number, tokens in enumerate(steps, 1):
        logprobs = tuple(Logprob(-token, (), ()) for token in tokens)
        finished = number == len(steps)
        detokenizer.commit(Tokens("", tuple(tokens), 0, 0, finished, token_logprobs=logprobs))
        if body.stream:
            writer._opening(0)
        if (body.stream or detokenizer.finish) and (choice := writer._delta(0)):
            yield choice
        if detokenizer.finish:
            return


def assemble(choices):
    content = ""
    reasoning = ""
    calls = []
    logprobs = []
    for choice in choices:
        part = choice.get("delta") or choice.get("message") or {}
        content += part.get("content") or ""
        reasoning += part.get("reasoning_content", "")
        logprobs += choice["logprobs"]["content"]
        for call in part.get("tool_calls", ()):
            if "id" in call:
                calls.append([call["function"]["name"], ""])
            calls[call.get("index", -1)][1] += call["function"]["arguments"]
    return reasoning, content, calls, choice["finish_reason"], logprobs


def parse(format_name, text, **options):
    tokens = [*TOKENIZERS[format_name].encode(text, False), EOS]
    full = assemble(choices(format_name, [tokens], **options))
    assert assemble(choices(format_name, [[token] for token in tokens], stream=True, **options)) == full
    return full[:4]


F = '{"name": "f", "arguments": {"x": "}\\"é"}}'
G = '{"arguments": {}, "name": "g"}'
BOTH = [["f", '{"x": "}\\"é"}'], ["g", "{}"]]


@pytest.mark.parametrize(
    ("format_name", "text", "expected"),
    [
        (
            "hermes",
            f"<think>\nHm.</think>\n\nSo:<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>",
            ("Hm.", "So:", BOTH),
        ),
        ("llama3", f"<|python_tag|>{F.replace('arguments', 'parameters')}; {G}", ("", "", BOTH)),
        ("llama3", f" {F}", ("", "", BOTH[:1])),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", ("", "", BOTH)),
    ],
)
def test_calls_in_each_format(format_name, text, expected):
    assert parse(format_name, text) == (*expected, "tool_calls")
    assert parse(format_name, text, parallel_tool_calls=False)[2] == BOTH[:1]


@pytest.mark.parametrize(
    ("format_name", "text"),
    [
        ("hermes", "a <tool_ b <think> c"),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call> oops"),
        ("llama3", ' {"answer": 42} and more'),
        ("llama3", '{"cut": '),
    ],
)
def test_what_is_no_call_stays_content(format_name, text):
    assert parse(format_name, text) == ("", text, [], "stop")


def test_a_thought_that_the_prompt_opened():
    assert parse("hermes", "So.</think>Yes", chat_template_kwargs={"tail": "<think>\n"}) == ("So.", "Yes", [], "stop")


@pytest.mark.parametrize(
    ("format_name", "form"),
    [("hermes", "So: <tool_call>\n%s\n</tool_call>"), ("llama3", "<|python_tag|>%s"), ("mistral", "[TOOL_CALLS][%s]")],
)
def test_a_strict_tool_allows_any_text_but_only_exact_calls(format_name, form):
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    body = conversation.ChatBody(messages=[{"role": "user"}], tools=tools)
    spec, _ = conversation.prepare(body, TOKENIZERS[format_name])
    grammar = spec.options.grammar.grammar
    compiler = Grammars(make_text(format_name), 263)
    key = "parameters" if format_name == "llama3" else "arguments"

    def allowed(text):
        constraint = compiler.constrain(Request((0,), 1, Sampling(9, grammar=grammar)))
        tokens = [*TOKENIZERS[format_name].encode(text, False), *make_text(format_name).eos_token_ids[:1]]
        chain = Tree(tokens, range(len(tokens)), [1.0] * len(tokens))
        return constraint.prune(chain).tokens == tokens

    calls = [form % json.dumps({"name": "f", key: {"x": value}}) for value in ("a", 1)]
    assert [allowed(text) for text in ("No call {at all}.", *calls)] == [True, True, False]


FRAGMENTS = [
    F,
    G,
    F[:20],
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "ST",
    "OP",
    *'{}[]"\\, \né€',
]


@settings(max_examples=400)
@given(
    st.sampled_from(list(TEMPLATES)),
    st.lists(st.sampled_from(FRAGMENTS) | st.integers(0, 262), min_size=1),
    st.randoms(),
)
def test_the_joined_stream_equals_the_full_response(format_name, parts, random):
    tokens = []
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
        else:
            tokens += TOKENIZERS[format_name].encode(part, False)
    cuts = [0, *sorted(random.sample(range(1, len(tokens)), random.randrange(len(tokens)))), len(tokens)]
    steps = [tokens[start:end] for start, end in itertools.pairwise(cuts)]
    assert assemble(choices(format_name, steps, stream=True)) == assemble(choices(format_name, [tokens]))
