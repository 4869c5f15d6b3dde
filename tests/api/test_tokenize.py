"""/tokenize and /detokenize, in SGLang's shapes and in vLLM's."""

import pytest
import tokenizers
import transformers

from tests.support import checkpoints
from tests.support.checkpoints import EOS
from tests.support.cluster import PLAIN, colocated

BOS = EOS + 1
TEXT = "né 😀"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer adds a BOS."""
    folder = checkpoints.save(tmp_path_factory.mktemp("bos"), checkpoints.random_model())
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(f"{folder}/tokenizer.json")
    return folder


@pytest.fixture(scope="module")
def server(model):
    with colocated(model, PLAIN) as server:
        yield server


@pytest.fixture(scope="module")
def reference(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_text_goes_to_tokens_and_back(server, reference, prefix):
    ids = reference.encode(TEXT)
    assert ids[0] == BOS
    assert server.ok(f"{prefix}/tokenize", {"prompt": TEXT}) == {"tokens": ids, "count": len(ids), "max_model_len": 512}
    assert server.ok(f"{prefix}/detokenize", {"tokens": ids}) == {"text": TEXT, "prompt": f"<s>{TEXT}"}
    for skip, text in ((True, TEXT), (False, f"<s>{TEXT}")):
        body = {"tokens": ids, "skip_special_tokens": skip}
        assert server.ok(f"{prefix}/detokenize", body) == {"text": text, "prompt": text}


def test_a_batch_and_the_options(server, reference):
    ids = reference.encode(TEXT, add_special_tokens=False)
    response = server.ok("/tokenize", {"prompt": [TEXT, ""], "add_special_tokens": False, "return_token_strs": True})
    assert (response["tokens"], response["count"]) == ([ids, []], [len(ids), 0])
    assert response["token_strs"] == [reference.convert_ids_to_tokens(ids), []]
    assert server.ok("/detokenize", {"tokens": [ids, []]})["text"] == [TEXT, ""]
    assert server.ok("/detokenize", {"tokens": []})["text"] == ""
    assert server.ok("/tokenize", {"prompt": []})["tokens"] == []


def test_messages_give_the_tokens_of_their_chat(server):
    body = {"messages": [{"role": "user", "content": TEXT}], "tools": [{"function": {"name": "lookup"}}]}
    chat = server.ok("/v1/chat/completions", body | {"max_tokens": 1, "return_token_ids": True})
    assert server.ok("/tokenize", body)["tokens"] == chat["prompt_token_ids"]
    assert server.ok("/tokenize", body | {"add_special_tokens": True})["tokens"] == [BOS, *chat["prompt_token_ids"]]


def test_a_text_over_the_context_is_counted(server):
    assert server.ok("/tokenize", {"prompt": "😀" * 250})["count"] == 1001


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": [{"role": "user"}]}, "either prompt or messages"),
        ("/tokenize", {"prompt": ["a" * 1000] * 300}, "tokens in all"),
        ("/detokenize", {"tokens": [[1] * 1000] * 300}, "tokens in all"),
        ("/detokenize", {"tokens": [[1], [259]]}, "the token id 259"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(server, path, body, named):
    status, response = server.call(path, body)
    assert status == 400
    assert named in response["error"]["message"]
