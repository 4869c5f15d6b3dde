"""Templates, detokenising and stops."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer

from pdspec.core.config import ModelSource
from pdspec.core.errors import RequestError
from pdspec.core.messages import Tokens
from pdspec.core.request import Request, Sampling
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.detokenizer import Finish, TextOptions, Transcript
from pdspec.text.tokenizer import Codec
from tests.support.checkpoints import SMOL


@pytest.fixture(scope="module")
def assets():
    return load_text_assets(ModelSource(SMOL), ModelSource(SMOL), None)


@pytest.fixture(scope="module")
def codec(assets):
    return Codec(assets)


@pytest.fixture(scope="module")
def oracle():
    return AutoTokenizer.from_pretrained(SMOL)


def transcribe(codec, steps, stop_ids=(), **options):
    transcript = Transcript(Request((1,), 1, Sampling(99, stop_token_ids=stop_ids)), TextOptions(**options), codec)
    pieces = []
    for i, tokens in enumerate(steps):
        transcript.commit(Tokens("", tuple(tokens), 0, 0, finished=i == len(steps) - 1))
        pieces.append(transcript.take_text())
    assert "".join(pieces) == transcript.text
    return transcript.text, transcript.tokens, transcript.finish


def test_a_chat_is_tokenised_as_transformers_does(codec, oracle):
    messages = [{"role": role, "content": "Naïve 猫  \n🙂"} for role in ("user", "assistant", "user")]
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert codec.encode(codec.render(messages), add_special_tokens=False) == expected


def test_templates_have_the_usual_helpers_and_no_way_out(assets):
    def render(template):
        return Codec(dataclasses.replace(assets, chat_template=template)).render([{"role": "user", "content": "é<"}])

    assert (
        render("{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ eos_token }}")
        == '"é<"<|im_end|>'
    )
    for template, message in (("{{ raise_exception('roles must alternate') }}", "alternate"), ("", "--chat-template")):
        with pytest.raises(RequestError, match=message):
            render(template)
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}")


@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49151), min_size=1, max_size=40), skip=st.booleans())
def test_any_tokens_decode_as_the_tokenizer_does(codec, oracle, tokens, skip):
    text, _, _ = transcribe(codec, [[token] for token in tokens], skip_special_tokens=skip)
    assert text == oracle.decode(tokens, skip_special_tokens=skip)


def test_sentencepiece_spaces_and_byte_fallback(assets):
    vocab = {token: id for id, token in enumerate(["▁", "a", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))])}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    codec = Codec(dataclasses.replace(assets, tokenizer_json=tokenizer.to_str()))
    steps = [[token] for token in tokenizer.encode("ab 猫 a\n").ids]
    assert transcribe(codec, steps, opens_text=True)[0] == "ab 猫 a\n"
    assert transcribe(codec, steps)[0] == " ab 猫 a\n"


@given(
    text=st.text("ab 猫", min_size=1, max_size=30),
    stops=st.lists(st.text("ab 猫", min_size=1, max_size=4), max_size=3).map(tuple),
    keep=st.booleans(),
    run=st.integers(2, 6),
)
def test_stops_do_not_depend_on_how_tokens_were_grouped(codec, text, stops, keep, run):
    tokens = codec.encode(text, add_special_tokens=False)
    singly = transcribe(codec, [[token] for token in tokens], stops=stops, keep_stop=keep)
    runs = [tokens[i : i + run] for i in range(0, len(tokens), run)]
    assert transcribe(codec, runs, stops=stops, keep_stop=keep) == singly

    ends = [(end, -len(stop), stop) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    if ends:
        end, _, stop = min(ends)
        assert (singly[0], singly[2]) == (text[: end if keep else end - len(stop)], Finish("stop", stop))
    else:
        assert singly == (text, tokens, Finish("length"))


def test_a_stop_token_is_counted_but_not_shown(codec):
    tokens = codec.encode("one two three", add_special_tokens=False)
    assert transcribe(codec, [tokens], (tokens[1],)) == ("one", tokens[:2], Finish("stop", tokens[1]))
    assert transcribe(codec, [tokens], (tokens[1],), keep_stop=True)[0] == "one two"
