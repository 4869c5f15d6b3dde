"""Every option gives what plain decoding gives, in every topology and with every drafter."""

import json
import re
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from pdspec.sampling.constraint import Grammars
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree, split

PROMPT = random_prompt(9) * 4
SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green"]},
        "sizes": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["colour", "sizes"],
    "additionalProperties": False,
}
HOT = {"temperature": 1.6, "sampling_seed": 3}
ENDS = {"ignore_eos": False}
OPTIONS = {
    "plain": {},
    "seed": HOT,
    "filters": HOT | {"min_p": 0.05, "top_p": 0.9, "top_k": 30},
    "logit_bias": {"logit_bias": {"65": 6, "66": 5.5, "3": -100}},
    "frequency_penalty": {"frequency_penalty": 2},
    "presence_penalty": HOT | {"presence_penalty": 2},
    "repetition_penalty": {"repetition_penalty": 3},
    "min_new_tokens": {"min_new_tokens": 13, "stop_token_ids": list(range(60, 124)), "logit_bias": {"70": 30}},
    "n": HOT | {"n": 3, "frequency_penalty": 0.5},
    "regex": ENDS | HOT | {"regex": "(ab|c){9} is the [0-9]{4}th", "n": 2},
    "ebnf": ENDS | {"ebnf": 'root ::= "(" item ")"\nitem ::= "x" item "y" | "zzzzzz"'},
    "json_schema": ENDS | HOT | {"json_schema": json.dumps(SCHEMA), "repetition_penalty": 1.2},
    "max_draft_tokens": {"max_draft_tokens": 1},
}
WITH_LOGPROBS = {"return_logprob": True, "top_logprobs_num": 3, "logprob_start_len": 5}
BODIES = [generate_body(PROMPT, 48, **options) | extra for options in OPTIONS.values() for extra in ({}, WITH_LOGPROBS)]


def essence(response):
    """For each choice, all that topology must not change."""
    choices = response if isinstance(response, list) else [response]
    essences = []
    for choice in choices:
        meta = choice["meta_info"]
        kept = {name: meta[name] for name in meta if "logprobs" in name or "finish" in name}
        essences.append((choice["text"], choice["output_ids"], kept))
    return essences


@pytest.fixture(scope="module")
def plain(learned):
    with colocated(learned, f"{PLAIN} --disable-radix-cache") as server:
        yield server


@pytest.fixture(scope="module")
def expected(plain):
    return [essence(plain.ok("/generate", body)) for body in BODIES]


def check_each_option_speculates(server):
    for name, options in OPTIONS.items():
        response = server.generate(PROMPT, 48, **options | {"n": 1})
        speculated = response["meta_info"]["spec_verify_ct"] < len(response["output_ids"]) - 1
        # A draft model proposes its tokens without the bias.
        assert speculated or "logit_bias" in options, name


@pytest.mark.parametrize("start", [colocated, split])
@pytest.mark.parametrize("drafter", ["NONE", "NGRAM", "STANDALONE", "EAGLE3", "EAGLE3,NGRAM", "adaptive"])
def test_each_option_equals_plain_decoding(learned, learned_head, expected, start, drafter):
    draft = learned if drafter == "STANDALONE" else learned_head
    flags = f"{fixed_tree(draft)} --speculative-algorithm {drafter}"
    if drafter == "adaptive":
        flags = f"--speculative-algorithm STANDALONE,NGRAM --speculative-draft-model {learned}"
    with start(learned, f"{flags} --chunked-prefill-size 21") as server:
        assert [essence(response) for response in server.all_at_once(BODIES)] == expected
        if drafter not in ("NONE", "adaptive"):
            check_each_option_speculates(server)
    with start(learned, f"{flags} --max-total-tokens 240 --chunked-prefill-size 21") as server:
        assert [essence(response) for response in server.all_at_once(BODIES)] == expected
        assert server.total("preemptions") > 0


def test_each_option_has_its_effect(expected):
    responses = dict(zip(OPTIONS, expected[::2], strict=True))
    distinct = {str(response) for response in responses.values()}
    assert len(distinct) == len(OPTIONS) - 1, responses  # all but max_draft_tokens differ
    assert all(re.fullmatch(OPTIONS["regex"]["regex"], text) for text, *_ in responses["regex"])
    assert re.fullmatch(r"\(x*(zzzzzz)?y*\)?", responses["ebnf"][0][0])
    assert set(json.loads(responses["json_schema"][0][0])) == {"colour", "sizes"}
    assert len(responses["min_new_tokens"][0][1]) == 14
    assert len({text for text, *_ in responses["n"]}) == 3


def test_penalties_and_logprobs_equal_transformers(tiny, tiny_draft):
    oracle = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    bias = {"9": 2.5, "200": -3}
    options = {"repetition_penalty": 1.3, "frequency_penalty": -0.6, "presence_penalty": 0.8, "logit_bias": bias}
    with split(tiny, f"{fixed_tree(tiny_draft)} --dtype float32 --chunked-prefill-size 7") as cluster:
        response = cluster.ok("/generate", generate_body(PROMPT, 60, **options) | WITH_LOGPROBS)
    tokens = torch.tensor(PROMPT + response["output_ids"])
    meta = response["meta_info"]
    assert meta["spec_verify_ct"] < 58 and len(set(response["output_ids"])) < 50
    logits = oracle(tokens[None]).logits[0].detach()  # [tokens, vocab]
    for position in range(len(PROMPT), len(tokens)):
        x = logits[position - 1].index_add(0, torch.tensor([9, 200]), torch.tensor(list(bias.values())))
        x = RepetitionPenaltyLogitsProcessor(1.3)(tokens[None, :position], x[None])[0]
        counts = tokens[len(PROMPT) : position].bincount(minlength=len(x))
        assert (x + 0.6 * counts - 0.8 * (counts > 0)).argmax() == tokens[position]

    logprobs = logits.log_softmax(1)[5:-1]
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert [entry[1] for entry in entries] == tokens[5:].tolist() and entries[0][0] is None
    assert [entry[0] for entry in entries[1:]] == pytest.approx(logprobs.gather(1, tokens[6:, None])[:, 0], abs=1e-3)
    top_entries = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
    # [tokens, 3, 2]: a logprob and its token
    tops = torch.tensor([[entry[:2] for entry in top] for top in top_entries])
    torch.testing.assert_close((tops[..., 0], tops[..., 1].long()), tuple(logprobs.topk(3)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("cache", ["", "--disable-radix-cache"])
def test_choices_share_one_prefill_and_one_transfer(learned, plain, cache):
    prompts = [random_prompt(100, seed) for seed in range(2)]
    with split(learned, cache, counts=(2, 2)) as cluster:
        cluster.ids(prompts[0])
        once = cluster.total("handoff_bytes")
        responses = cluster.generate(prompts[1], n=8, **HOT)
        alone = [plain.ids(prompts[1], **HOT | {"sampling_seed": 3 + i}) for i in range(8)]
        assert [response["output_ids"] for response in responses] == alone
        assert cluster.total("handoff_bytes") == 2 * once
        assert cluster.total("prompt_tokens") - cluster.total("cached_tokens") == 2 * 100 + 7 * 4


def test_forced_tokens_are_drafted_and_a_request_can_decline_speculation(tiny):
    forced = {"regex": "The only possible answer[.]", "ignore_eos": False}
    with split(tiny, "--no-speculative-adaptive") as cluster:
        responses = [cluster.generate("a", 40, **forced, max_draft_tokens=most) for most in (None, 2, 0)]
    assert {response["text"] for response in responses} == {"The only possible answer."}
    assert [response["meta_info"]["spec_verify_ct"] for response in responses] == [3, 9, 25]


def test_tenants_share_neither_pages_nor_ngrams(tiny):
    with split(tiny, "--no-speculative-adaptive") as cluster:
        body = generate_body(random_prompt(40), 40)
        salts = ("a", "b", "", "b")
        metas = [cluster.ok("/generate", body | {"cache_salt": salt})["meta_info"] for salt in salts]
    assert [meta["cached_tokens"] for meta in metas] == [0, 0, 0, 32]
    first, *others, again = (meta["spec_verify_ct"] for meta in metas)
    assert others == [first, first] and again < first / 2


def test_a_slow_grammar_holds_up_no_other_request(tiny, monkeypatch):
    release = threading.Event()
    compile = Grammars.constrain
    monkeypatch.setattr(Grammars, "constrain", lambda *args: release.wait(20) and compile(*args))
    with split(tiny) as cluster:
        slow = cluster.send("/generate", generate_body("a", regex="b", ignore_eos=False))
        wait_until(lambda: cluster.total("queued_requests"))
        assert len(cluster.ids("a")) == 24
        release.set()
        assert json.load(slow.getresponse())["text"] == "b"
