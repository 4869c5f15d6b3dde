"""Templates, detokenising and stops."""

import dataclasses

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer

from pdspec.core.config import ModelSource
from pdspec.core.errors import RequestError
from pdspec.core.messages import Tokens
from pdspec.core.request import Request, Sampling
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.detokenizer import Detokenizer, Finish, TextOptions
from pdspec.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL


@pytest.fixture(scope="module")
def assets():
    return load_text_assets(ModelSource(SMOL), ModelSource(SMOL), None)


@pytest.fixture(scope="module")
def tokenizer(assets):
    return Tokenizer(assets)


@pytest.fixture(scope="module")
def oracle():
    return AutoTokenizer.from_pretrained(SMOL)


def detokenize(tokenizer, steps, stop_ids=(), **options):
    request = Request((1,), 1, Sampling(99, stop_token_ids=stop_ids))
    detokenizer = Detokenizer(request, TextOptions(**options), tokenizer)
    pieces = []
    for i, tokens in enumerate(steps):
        detokenizer.commit(Tokens("", tuple(tokens), 0, 0, finished=i == len(steps) - 1))
        pieces.append(detokenizer.take_text())
    assert "".join(pieces) == detokenizer.text
    return detokenizer.text, detokenizer.tokens, detokenizer.finish


def test_a_chat_is_tokenised_as_transformers_does(tokenizer, oracle):
    messages = [{"role": role, "content": "Naïve 猫  \n🙂"} for role in ("user", "assistant", "user")]
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode(tokenizer.render(messages), add_special_tokens=False) == expected


def test_templates_have_the_usual_helpers_and_no_way_out(assets):
    def render(template):
        tokenizer = Tokenizer(dataclasses.replace(assets, chat_template=template))
        return tokenizer.render([{"role": "user", "content": "é<"}])

    template = "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}{{ eos_token }}"
    assert render(template) == '"é<"<|im_end|>'
    with pytest.raises(RequestError, match="alternate"):
        render("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(RequestError, match="--chat-template"):
        render("")
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}")


@given(tokens=st.lists(st.integers(0, 300) | st.integers(0, 49151), min_size=1, max_size=40), skip=st.booleans())
def test_any_tokens_decode_as_the_tokenizer_does(tokenizer, oracle, tokens, skip):
    text, _, _ = detokenize(tokenizer, [[token] for token in tokens], skip_special_tokens=skip)
    assert text == oracle.decode(tokens, skip_special_tokens=skip)


def test_sentencepiece_spaces_and_byte_fallback(assets):
    vocab = {token: id for id, token in enumerate(["▁", "a", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer = Tokenizer(dataclasses.replace(assets, tokenizer_json=backend.to_str()))
    steps = [[token] for token in backend.encode("ab 猫 a\n").ids]
    assert detokenize(tokenizer, steps, opens_text=True)[0] == "ab 猫 a\n"
    assert detokenize(tokenizer, steps)[0] == " ab 猫 a\n"


@given(
    text=st.text("ab 猫", min_size=1, max_size=30),
    stops=st.lists(st.text("ab 猫", min_size=1, max_size=4), max_size=3).map(tuple),
    keep=st.booleans(),
    run=st.integers(2, 6),
)
def test_stops_do_not_depend_on_how_tokens_were_grouped(tokenizer, text, stops, keep, run):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    singly = detokenize(tokenizer, [[token] for token in tokens], stops=stops, keep_stop=keep)
    runs = [tokens[i : i + run] for i in range(0, len(tokens), run)]
    assert detokenize(tokenizer, runs, stops=stops, keep_stop=keep) == singly

    ends = [(end, -len(stop), stop) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    if ends:
        end, _, stop = min(ends)
        assert (singly[0], singly[2]) == (text[: end if keep else end - len(stop)], Finish("stop", stop))
    else:
        assert singly == (text, tokens, Finish("length"))


def test_a_stop_token_is_counted_but_not_shown(tokenizer):
    tokens = tokenizer.encode("one two three", add_special_tokens=False)
    assert detokenize(tokenizer, [tokens], (tokens[1],)) == ("one", tokens[:2], Finish("stop", tokens[1]))
    assert detokenize(tokenizer, [tokens], (tokens[1],), keep_stop=True)[0] == "one two"
