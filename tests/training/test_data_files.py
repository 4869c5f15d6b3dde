import json

import pytest

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.tokenizer import Codec
from pdspec.training.prompts import read_prompts

QUESTION = "Café\u2028au lait?"
USER, ANSWER = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Oui"}
FORMS = [
    QUESTION,
    {"prompt": QUESTION},
    {"question": QUESTION, "answer": "Oui", "prompt": None},
    {"instruction": QUESTION, "input": ""},
    {"turns": [QUESTION, "And then?"]},
    [USER],
    {"messages": [USER, ANSWER]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]},
    {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "Oui"}]},
]


@pytest.fixture(scope="module")
def codec(tiny):
    return Codec(load_text_assets(ModelSource(tiny), ModelSource(tiny), None))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_gives_the_same_prompt(codec, tmp_path, encoding, newline):
    text = "\n \n".join(json.dumps(form, ensure_ascii=False) for form in FORMS)
    (tmp_path / "data").write_text(text, encoding, newline=newline)
    expected = codec.encode(f"<s>user: {QUESTION}</s><s>assistant:", False)
    assert list(read_prompts(tmp_path / "data", codec)) == [expected] * len(FORMS)


def test_earlier_turns_stay(codec, tmp_path):
    (tmp_path / "data").write_text(json.dumps({"messages": [USER, ANSWER, USER, ANSWER]}))
    assert list(read_prompts(tmp_path / "data", codec)) == [codec.encode(codec.render([USER, ANSWER, USER]), False)]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "a"', "JSON"),
        (b'{"promt": "a"}', "keys prompt"),
        (b'{"prompt": 3}', "must be text"),
        (b'" "', "no text from the user"),
        (b'"caf\xe9"', "UTF-8"),
        (b'"\\ud800"', "UTF-8"),
        (b'[{"role": "wizard", "content": "a"}]', "wizard"),
        (b'[{"role": "user"}]', "content"),
    ],
)
def test_a_bad_line_is_reported_by_number(codec, tmp_path, line, problem):
    (tmp_path / "data").write_bytes(b'"fine"\r\n\r\n' + line + b'\r\n"fine"')
    with pytest.raises(ConfigError, match=f"line 3: .*{problem}"):
        list(read_prompts(tmp_path / "data", codec))
