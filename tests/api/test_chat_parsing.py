"""Reasoning, content and tool calls, however the reply's tokens are grouped into steps."""

import itertools
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdspec.api.openai import conversation
from pdspec.api.openai.chat import ChatWriter
from pdspec.core.messages import Tokens
from pdspec.core.request import Request, Sampling, Score
from pdspec.core.step import Tree
from pdspec.core.worker import TextAssets
from pdspec.sampling.constraint import Grammars
from pdspec.text.detokenizer import TextOptions, Transcript
from pdspec.text.tokenizer import Codec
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


def make_text(family):
    tokenizer = byte_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return TextAssets(tokenizer.to_str(), TEMPLATES[family] + "{{ tail }}", "{}", (EOS,), "{}")


CODECS = {family: Codec(make_text(family)) for family in TEMPLATES}


def choices(family, steps, **options):
    """The choice of each chunk, or of the whole reply, for an answer that comes in these steps."""
    codec = CODECS[family]
    body = conversation.ChatBody(messages=[{"role": "user"}], tools=TOOLS, logprobs=True, **options)
    talk, request = conversation.prepare(body, codec), Request((0,), 1, Sampling(9999, stop_token_ids=(EOS,)))
    transcript = Transcript(request, TextOptions(("STOP",), markers=talk.markers), codec)
    model, reply = (
        SimpleNamespace(codec=codec, info=SimpleNamespace(model_name="")),
        SimpleNamespace(id="", transcripts=[transcript]),
    )
    writer = ChatWriter(model, body, reply, talk.expected)
    for number, tokens in enumerate(steps, 1):
        transcript.commit(
            Tokens("", tuple(tokens), 0, 0, number == len(steps), 0, tuple(Score(-t, (), ()) for t in tokens))
        )
        if body.stream:
            writer._opening(0)
        if (body.stream or transcript.finish) and (choice := writer._news(0)):
            yield choice
        if transcript.finish:
            return


def assemble(choices):
    content, reasoning, calls, logprobs = "", "", [], []
    for choice in choices:
        part = choice.get("delta") or choice.get("message") or {}
        content, reasoning = content + (part.get("content") or ""), reasoning + part.get("reasoning_content", "")
        logprobs += choice["logprobs"]["content"]
        for call in part.get("tool_calls", ()):
            calls += [[call["function"]["name"], ""]] if "id" in call else []
            calls[call.get("index", -1)][1] += call["function"]["arguments"]
    return reasoning, content, calls, choice["finish_reason"], logprobs


def parse(family, text, **options):
    tokens = [*CODECS[family].encode(text, False), EOS]
    whole = assemble(choices(family, [tokens], **options))
    assert assemble(choices(family, [[token] for token in tokens], stream=True, **options)) == whole
    return whole[:4]


F, G = '{"name": "f", "arguments": {"x": "}\\"é"}}', '{"arguments": {}, "name": "g"}'
BOTH = [["f", '{"x": "}\\"é"}'], ["g", "{}"]]


@pytest.mark.parametrize(
    ("family", "text", "expected"),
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
def test_calls_in_each_format(family, text, expected):
    assert parse(family, text) == (*expected, "tool_calls")
    assert parse(family, text, parallel_tool_calls=False)[2] == BOTH[:1]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "a <tool_ b <think> c"),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call> oops"),
        ("llama3", ' {"answer": 42} and more'),
        ("llama3", '{"cut": '),
    ],
)
def test_what_is_no_call_stays_content(family, text):
    assert parse(family, text) == ("", text, [], "stop")


def test_a_thought_that_the_prompt_opened():
    assert parse("hermes", "So.</think>Yes", chat_template_kwargs={"tail": "<think>\n"}) == ("So.", "Yes", [], "stop")


@pytest.mark.parametrize(
    ("family", "form"),
    [("hermes", "So: <tool_call>\n%s\n</tool_call>"), ("llama3", "<|python_tag|>%s"), ("mistral", "[TOOL_CALLS][%s]")],
)
def test_a_strict_tool_allows_any_text_but_only_exact_calls(family, form):
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    _, grammar = conversation.prepare(
        conversation.ChatBody(messages=[{"role": "user"}], tools=tools), CODECS[family]
    ).grammar
    compiler, key = Grammars(make_text(family), 263), "parameters" if family == "llama3" else "arguments"

    def allowed(text):
        constraint = compiler.constrain(Request((0,), 1, Sampling(9, grammar=grammar)))
        tokens = [*CODECS[family].encode(text, False), *make_text(family).eos_token_ids[:1]]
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
def test_the_joined_stream_equals_the_whole_reply(family, parts, random):
    tokens = [t for part in parts for t in ([part] if isinstance(part, int) else CODECS[family].encode(part, False))]
    cuts = [0, *sorted(random.sample(range(1, len(tokens)), random.randrange(len(tokens)))), len(tokens)]
    steps = [tokens[start:end] for start, end in itertools.pairwise(cuts)]
    assert assemble(choices(family, steps, stream=True)) == assemble(choices(family, [tokens]))
