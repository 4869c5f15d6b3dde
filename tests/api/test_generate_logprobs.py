"""Logprobs after the temperature, and the streams of /generate that carry many."""

import dataclasses
import json
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from pdspec.api import parsing, responses
from pdspec.api.sglang import logprobs
from pdspec.api.sglang.bodies import PER_PROMPT_FIELDS, GenerateBody
from pdspec.core.errors import RequestError
from pdspec.rpc import convert
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree, split

PROMPT = random_prompt(9) * 4
WITH_LOGPROBS = {"return_logprob": True, "top_logprobs_num": 3, "logprob_start_len": 0}
LISTS = [f"{side}_{kind}_logprobs" for side in ("input", "output") for kind in ("token", "top")]
# Each temperature, with the option and without.
CASES = [(temperature, after) for temperature in (0, 0.3, 1.7) for after in (True, False)]


def body_of(temperature, after):
    options = {"temperature": temperature, "sampling_seed": 1, "logprobs_after_temperature": after}
    return generate_body(PROMPT, 24, **options) | WITH_LOGPROBS


def lists_of(response):
    return [response["output_ids"], *(response["meta_info"][name] for name in LISTS)]


@pytest.fixture(scope="module")
def plain(tiny):
    with colocated(tiny, f"{PLAIN} --dtype float32") as server:
        yield server


@pytest.fixture(scope="module")
def cluster(tiny, tiny_draft):
    flags = f"{fixed_tree(tiny_draft)} --speculative-algorithm STANDALONE,NGRAM --dtype float32"
    with split(tiny, flags) as cluster:
        yield cluster


def test_logprobs_after_the_temperature_equal_transformers_in_any_batch(tiny, plain, cluster):
    bodies = [body_of(*case) for case in CASES]
    results = cluster.all_at_once(bodies)
    assert list(map(lists_of, results)) == [lists_of(plain.ok("/generate", body)) for body in bodies]

    oracle = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    for (temperature, after), response in zip(CASES, results, strict=True):
        meta = response["meta_info"]
        assert meta["spec_verify_ct"] < 23
        tokens = torch.tensor(PROMPT + response["output_ids"])
        logits = oracle(tokens[None]).logits[0, :-1].detach()  # [tokens - 1, vocab]
        if after and temperature:
            logits[len(PROMPT) - 1 :] /= temperature
        expected = logits.log_softmax(1)
        own = [entry[0] for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]]
        assert own == pytest.approx(expected.gather(1, tokens[1:, None])[:, 0], abs=1e-3)
        tops = [[entry[0] for entry in top] for top in meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]]
        torch.testing.assert_close(torch.tensor(tops), expected.topk(3).values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_option_is_refused_where_an_older_worker_would_ignore_it(cluster, monkeypatch, role):
    (client,) = (client for client in cluster.registry.clients if client.info.role == role)
    monkeypatch.setattr(client, "info", dataclasses.replace(client.info, has_logprobs_after_temperature=False))
    status, response = cluster.call("/generate", body_of(0.3, after=True))
    assert (status, response["error"]["param"]) == (400, "logprobs_after_temperature")
    cluster.ok("/generate", body_of(0.3, after=False))
    cluster.wait_idle()


def test_an_incremental_stream_adds_up_to_the_response(cluster):
    prompts = [random_prompt(100), PROMPT]
    body = generate_body(prompts, 60, n=2, temperature=0.8, sampling_seed=1, stop="never") | WITH_LOGPROBS
    body |= {"return_text_in_logprobs": True, "return_step_lengths": True, "incremental_stream": True}
    events = list(cluster.stream("/generate", body))
    assert len(events) > 4
    for index, response in enumerate(cluster.ok("/generate", body)):
        own = [event for event in events if event["index"] == index]
        assert "".join(event["text"] for event in own) == response["text"]
        added = [[item for part in parts for item in part] for parts in zip(*map(lists_of, own), strict=True)]
        assert added == lists_of(response)
        assert sum(sum(event["meta_info"]["step_lengths"]) for event in own) == 60
        assert own[-1]["meta_info"]["completion_tokens"] == 60


@pytest.mark.parametrize("stream", [True, False])
def test_each_logprob_is_encoded_once_and_others_have_turns_meanwhile(plain, monkeypatch, stream):
    add = logprobs.LogprobLists._add
    sizes = []
    turns = []
    turns_seen = set()

    def counted(lists, tokens, values):
        if lists._side == "input":
            turns_seen.add(len(turns))
            plain._loop.call_soon(turns.append, None)
        sizes.append(len(tokens))
        add(lists, tokens, values)

    monkeypatch.setattr(logprobs.LogprobLists, "_add", counted)
    body = generate_body(random_prompt(320), 100, n=2) | WITH_LOGPROBS
    results = list(plain.stream("/generate", body)) if stream else plain.ok("/generate", body)
    assert sum(sizes) == 320 + 2 * 100
    assert len(turns_seen) == 320 // logprobs.TOKENS_AT_ONCE
    for result in results:
        lengths = list(map(len, lists_of(result)))
        count = result["meta_info"]["completion_tokens"]
        assert lengths == [count, 320, 320, count, count]


def test_a_large_event_is_unpacked_off_the_loop_and_sent_in_parts(plain, monkeypatch):
    body = generate_body(random_prompt(500), 3) | WITH_LOGPROBS | {"top_logprobs_num": 20}
    expected = lists_of(plain.ok("/generate", body))
    unpack = convert.events.unpack
    frame = responses._frame
    threads = set()
    sizes = []
    monkeypatch.setattr("pdspec.balancer.worker_client._LARGE_BATCH_BYTES", 10_000)
    monkeypatch.setattr(convert.events, "unpack", lambda batch: threads.add(threading.get_ident()) or unpack(batch))
    monkeypatch.setattr(responses, "_frame", lambda event: sizes.append(len(event)) or frame(event))
    assert lists_of(list(plain.stream("/generate", body))[-1]) == expected
    assert threads - {plain._thread.ident}
    assert max(sizes) < 2 * logprobs.PART_BYTES < sum(sizes) / 4


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_each_prompt_may_have_its_own_salt(plain, field):
    prompt = random_prompt(40)
    plain.ok("/generate", generate_body(prompt, 1) | {field: "a"})
    results = plain.ok("/generate", generate_body([prompt, prompt], 1) | {field: ["b", "a"]})
    assert [response["meta_info"]["cached_tokens"] for response in results] == [0, 32]


@pytest.mark.parametrize("field", PER_PROMPT_FIELDS)
def test_a_long_list_is_refused_without_an_error_for_each_item(monkeypatch, field):
    describe = parsing._describe
    counts = []
    monkeypatch.setattr(parsing, "_describe", lambda error: counts.append(error.error_count()) or describe(error))
    good = json.loads(GenerateBody(text="a", rid="a").model_dump_json())[field]
    for items, problem in (([0.5] * 1000, rf"{field}\.0"), ([good] * 1025, "at most 1024")):
        with pytest.raises(RequestError, match=problem):
            parsing.validate({"text": "a", field: items}, GenerateBody)
    assert max(counts) == 2
