"""Kimi K2's tokenizer, which is published as a tiktoken.model with code of its own."""

import base64
import json

import pytest

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.tokenizer import Tokenizer

MERGED = ["12", "123", "1234", "ab", "aB", "abab", "猫".encode()[:2], "猫", "a猫"]
TOKENS = [bytes([byte]) for byte in range(256)] + [each.encode() if isinstance(each, str) else each for each in MERGED]
BOS = len(TOKENS)
ADDED = {BOS: ("[BOS]", True), BOS + 1: ("[EOS]", True), BOS + 11: ("<|tool_call_begin|>", False)}


def load(folder, code="tokenization_kimi", last_line=b""):
    lines = [base64.b64encode(token) + b" %d\n" % rank for rank, token in enumerate(TOKENS)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines) + last_line)
    (folder / f"{code}.py").write_text("raise SystemExit('the code was run')")
    (folder / "config.json").write_text('{"model_type": "kimi_k2"}')
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": [f"{code}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id: {"content": text, "special": special} for id, (text, special) in ADDED.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    source = ModelSource(str(folder))
    return Tokenizer(load_text_assets(source, source, None))


def test_it_loads_without_its_code(tmp_path):
    tokenizer = load(tmp_path)
    # Digits go in threes, and a change of case or of script begins a word.
    for text, pieces in {"1234": ["123", "4"], "ababaB": ["abab", "a", "B"], "a猫": ["a", "猫"]}.items():
        assert [tokenizer.spelling(token) for token in tokenizer.encode(text, True)] == pieces
    assert tokenizer.encode("[BOS]<|tool_call_begin|>", True) == [BOS, BOS + 11]
    assert tokenizer.decode([BOS, BOS + 5, BOS + 11], skip_special_tokens=True) == "<|tool_call_begin|>"
    assert tokenizer.eos_token_ids == (BOS + 1,)
    assert tokenizer.render([{"role": "user", "content": "Hi"}]) == "[BOS]Hi"


def test_another_models_is_refused_with_what_to_pass(tmp_path):
    with pytest.raises(ConfigError, match=r"not Kimi K2's.*--tokenizer-path"):
        load(tmp_path, code="tokenization_other")


def test_a_bad_line_is_named(tmp_path):
    with pytest.raises(ConfigError, match=f"line {len(TOKENS) + 1} of tiktoken.model"):
        load(tmp_path, last_line=b"oops")
