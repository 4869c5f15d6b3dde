"""Tokenizers and chat templates in their published forms, against transformers."""

import codecs
import io
import json
import os
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
from tokenizers import processors
from transformers import AutoTokenizer

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError, RequestError
from pdspec.loader import hub
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, SMOL, TEMPLATE, byte_tokenizer

BOS = EOS + 1
TEXTS = ["the cat sat", " Naïve 猫  12345\n🙂", "a<tool>b </s> the <s>cat", "<|endoftext|>", ""]
MESSAGES = [{"role": "user", "content": "the <tool> cat"}]
TOOLS = [{"type": "function", "function": {"name": "café", "parameters": {}}}]
# These start and end with whitespace that Jinja treats specially, and use a macro and the variables' defaults.
DEFAULT = "\n{{ messages[0].content }}{{ eos_token }}{% if documents is not none %}?{% endif %}\n\n  "
TOOL_USE = "  {% macro show(x) %}{{ x | tojson }}{% endmacro %}\n{{ show(tools) }}{{ messages[0].content }}\n\n"
ADDED = {"content": "<tool>", "lstrip": False, "rstrip": False, "normalized": False, "single_word": False}


def write(folder, files):
    for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def fast_files(post_processor=None, **settings):
    backend = byte_tokenizer().backend_tokenizer
    if post_processor:
        backend.post_processor = processors.TemplateProcessing(post_processor, None, [("<s>", BOS), ("</s>", EOS)])
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    return {"tokenizer.json": backend.to_str(), "tokenizer_config.json": defaults | settings}


def sentencepiece_files():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a bat and the rat"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=285,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    return {"tokenizer.model": model.getvalue(), "tokenizer_config.json": settings}


def vocab_and_merges_files():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: id for id, token in enumerate([*alphabet, "at", "cat", "<|endoftext|>"])}
    return {
        "config.json": {"model_type": "qwen2"},
        "vocab.json": vocab,
        "merges.txt": "#version: 0.2\na t\nc at\n",
        "chat_template.jinja": TEMPLATE,
    }


FORMS = {
    "tokenizer.model": sentencepiece_files,
    "tokenizer.model and added_tokens.json": lambda: sentencepiece_files() | {"added_tokens.json": {"<tool>": 285}},
    "vocab.json and merges.txt": vocab_and_merges_files,
    "tokens in tokenizer_config.json": lambda: fast_files(
        added_tokens_decoder={"259": ADDED | {"special": True}}, chat_template=TEMPLATE
    ),
    "tokens in added_tokens.json": lambda: fast_files(chat_template=TEMPLATE) | {"added_tokens.json": {"<tool>": 259}},
    "tokens in special_tokens_map.json": lambda: (
        fast_files(chat_template=TEMPLATE) | {"special_tokens_map.json": {"eos_token": ADDED}}
    ),
    "additional_special_tokens": lambda: fast_files(additional_special_tokens=["<tool>"], chat_template=TEMPLATE),
    "chat_template.jinja": lambda: fast_files(chat_template="outdated") | {"chat_template.jinja": DEFAULT},
    "a list of templates": lambda: fast_files(
        chat_template=[{"name": "tool_use", "template": TOOL_USE}, {"name": "default", "template": DEFAULT}]
    ),
    "additional_chat_templates": lambda: (
        fast_files() | {"chat_template.jinja": DEFAULT, "additional_chat_templates/tool_use.jinja": TOOL_USE}
    ),
}


def assets_of(folder):
    return load_text_assets(ModelSource(str(folder)), ModelSource(str(folder)), None)


@pytest.mark.parametrize("form", FORMS)
def test_ids_and_text_are_those_of_transformers(tmp_path, form):
    write(tmp_path, FORMS[form]())
    ours = Tokenizer(assets_of(tmp_path))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert oracle.eos_token_id in ours.eos_token_ids
    assert set(oracle.all_special_ids) <= ours.special_ids
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == oracle.encode(text)
        ids = oracle.encode(text, add_special_tokens=False)
        pieces = [ours.piece(token, opening=index == 0) for index, token in enumerate(ids)]
        assert b"".join(pieces).decode() == oracle.decode(ids)
    for variables in ({}, {"tools": TOOLS}):
        expected = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False, **variables)
        assert ours.render(MESSAGES, **variables) == expected


@pytest.mark.parametrize("form", FORMS)
def test_the_path_and_byte_order_marks_change_nothing(tmp_path, form):
    files = FORMS[form]()
    plain = write(tmp_path / "plain", files)
    marked = write(tmp_path / "marked", files)
    for path in marked.rglob("*.*"):
        if path.suffix != ".model":
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert assets_of(marked) == assets_of(plain)


def test_another_process_reads_the_same_assets_without_torch(tmp_path):
    """They are part of the model's identity."""
    extra = [f"<extra {number}>" for number in range(20)]
    write(tmp_path, fast_files(add_bos_token=True, additional_special_tokens=extra, image_token="<a>", x_token="<b>"))
    program = """
import sys
from pdspec.core.config import ModelSource
from pdspec.loader.tokenizer import load_text_assets
source = ModelSource(sys.argv[1])
print(ascii(load_text_assets(source, source, None)), "torch" in sys.modules)
"""
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], env=environment, text=True)
    assert output == f"{assets_of(tmp_path)!a} False\n"


@pytest.mark.parametrize(
    ("post_processor", "add_bos_token", "before", "after"),
    [
        (None, True, [BOS], []),
        ("<s> $A", True, [BOS], []),
        ("$A </s>", True, [BOS], [EOS]),
        ("<s> $A", False, [BOS], []),
        (None, False, [], []),
    ],
)
def test_a_plain_prompt_has_one_bos_if_either_file_asks(tmp_path, post_processor, add_bos_token, before, after):
    write(tmp_path, fast_files(post_processor, add_bos_token=add_bos_token, chat_template="{{ bos_token }}cat"))
    tokenizer = Tokenizer(assets_of(tmp_path))
    bare = tokenizer.encode("cat", add_special_tokens=False)
    assert len(bare) == 3
    assert tokenizer.encode("cat", add_special_tokens=True) == before + bare + after
    assert tokenizer.encode(tokenizer.render(MESSAGES), add_special_tokens=False) == [BOS, *bare]


def test_a_tokenizer_json_is_taken_as_it_is_whatever_class_is_named():
    """transformers' GPT2Tokenizer, which SmolLM2 names, drops the file's rule for digits."""
    text = "a  12\n\n3"
    published = tokenizers.Tokenizer.from_file(str(hub.fetch(ModelSource(SMOL), hub.TEXT_FILES) / "tokenizer.json"))
    assert Tokenizer(assets_of(SMOL)).encode(text, add_special_tokens=True) == published.encode(text).ids


def test_a_multimodal_model_has_its_template_and_eos_elsewhere(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"eos_token_id": [3, 4]}}
    write(tmp_path, fast_files() | {"chat_template.json": {"chat_template": TEMPLATE}, "config.json": config})
    assets = assets_of(tmp_path)
    assert assets.chat_template == TEMPLATE
    assert assets.eos_token_ids == (3, 4, EOS)


def test_a_template_for_tools_alone_refuses_other_chats(tmp_path):
    write(tmp_path, fast_files(chat_template=[{"name": "tool_use", "template": TOOL_USE}]))
    tokenizer = Tokenizer(assets_of(tmp_path))
    assert "café" in tokenizer.render(MESSAGES, tools=TOOLS)
    with pytest.raises(RequestError, match="only for requests with tools"):
        tokenizer.render(MESSAGES)


def test_code_in_a_model_folder_is_never_run(tmp_path):
    custom = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["tokenizer_code.Custom", None]}}
    code = {"tokenizer_code.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    assert assets_of(write(tmp_path / "fast", fast_files(**custom) | code)).eos_token_ids == (EOS,)
    slow = {"vocab.json": {}, "tokenizer_config.json": custom, "config.json": {"model_type": "custom"}}
    with pytest.raises(ConfigError, match=r"cannot load the tokenizer in .*slow.*custom code"):
        assets_of(write(tmp_path / "slow", slow | code))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer.json; name a model that has one with --tokenizer-path"),
        ({"tokenizer.json": "{"}, "cannot load the tokenizer in"),
        ({"tokenizer.model": "version https://git-lfs"}, "cannot load the tokenizer in"),
        (fast_files() | {"added_tokens.json": "{"}, "cannot read .*added_tokens.json"),
    ],
)
def test_a_missing_or_broken_tokenizer_is_named(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        assets_of(write(tmp_path, files))
