"""The data files that `bench` and `train-draft` read."""

import json
import os
from pathlib import Path

import pytest

from pdspec.bench import prompts as bench
from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.tokenizer import Tokenizer
from pdspec.training.prompts import read_prompts

QUESTION = "Café\u2028au lait?"
USER = {"role": "user", "content": QUESTION}
ASSISTANT = {"role": "assistant", "content": "Oui"}
FORMS = [
    [USER],
    QUESTION,
    {"prompt": QUESTION},
    {"question": QUESTION, "answer": "Oui", "prompt": None},
    {"instruction": QUESTION, "input": ""},
    {"turns": [QUESTION, "And then?"]},
    {"turns": QUESTION},
    {"turns": [USER, ASSISTANT]},
    {"messages": [USER, ASSISTANT]},
    {"messages": [USER, {"role": "assistant", "content": None}, {"role": "tool", "content": "1"}]},
    {"messages": [{"role": "User", "content": QUESTION}]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]},
    {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "Oui"}]},
]
LAYOUTS = {
    "lines": "\n \n".join(json.dumps(form, ensure_ascii=False) for form in FORMS),
    "list": json.dumps(FORMS, ensure_ascii=False),
    "indented list": "\n" + json.dumps(FORMS, ensure_ascii=False, indent=1),
}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(load_text_assets(ModelSource(tiny), ModelSource(tiny), None))


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_form_gives_both_commands_the_same_prompt(tokenizer, data, layout, encoding, newline):
    data.write_text(LAYOUTS[layout], encoding, newline=newline)
    expected = tokenizer.encode(f"<s>user: {QUESTION}</s><s>assistant:", False)
    assert list(read_prompts(data, tokenizer)) == [expected] * len(FORMS)
    assert bench.read(data) == [bench.Prompt(QUESTION)] * len(FORMS)


def test_training_keeps_earlier_turns_and_bench_takes_the_first(tokenizer, data):
    messages = [USER, ASSISTANT, {"role": "user", "content": "Why?"}]
    data.write_text(json.dumps([*messages, ASSISTANT]))
    assert list(read_prompts(data, tokenizer)) == [tokenizer.encode(tokenizer.render(messages), False)]
    assert bench.read(data) == [bench.Prompt(QUESTION)]


def test_bench_takes_the_last_number_of_an_answer_and_reads_only_what_it_needs(data):
    data.write_text('{"question": "a", "answer": "2 + 2\\n#### 4"}\n{"question": "b", "answer": 0}\noops')
    assert bench.read(data, 2) == [bench.Prompt("a", 4), bench.Prompt("b", 0)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bench_reads_a_pipe(layout):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w", encoding="utf-8") as pipe:
        pipe.write(LAYOUTS[layout])
    with os.fdopen(reader):
        assert bench.read(Path(f"/dev/fd/{reader}")) == [bench.Prompt(QUESTION)] * len(FORMS)


def test_conversations_without_the_user_are_left_out_with_a_warning(data, caplog):
    data.write_text(json.dumps([{"prompt": "a"}, {"conversations": []}, {"messages": [ASSISTANT]}, {"prompt": "b"}]))
    assert bench.read(data) == [bench.Prompt("a"), bench.Prompt("b")]
    assert caplog.messages == [f"{data}, record 2 has no text from the user; it and any others like it are left out"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "a"', "JSON"),
        (b'{"promt": "a"}', "keys turns, prompt"),
        (b'{"prompt": 3}', "must be text"),
        (b'" "', "no text from the user"),
        (b'"caf\xe9"', "UTF-8"),
        (b'"\\ud800"', "UTF-8"),
        (b'[{"role": "wizard", "content": "a"}]', "wizard"),
        (b'[{"role": "user"}]', "content"),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "text parts"),
    ],
)
def test_a_bad_line_is_reported_by_number(tokenizer, data, line, problem):
    data.write_bytes(b'"fine"\r\n\r\n' + line + b'\r\n"fine"')
    with pytest.raises(ConfigError, match=f"line 3: .*{problem}"):
        list(read_prompts(data, tokenizer))
    with pytest.raises(ConfigError, match=f"line 3: .*{problem}"):
        bench.read(data)


@pytest.mark.parametrize(
    ("text", "message"),
    [('[\n"a",\n"b"\n"c"]', "line 4: it is not valid JSON"), ('["a", 3]', "record 2: "), ("[]", "has no prompts")],
)
def test_a_bad_list_is_reported_by_place(data, text, message):
    data.write_text(text)
    with pytest.raises(ConfigError, match=message):
        bench.read(data)
