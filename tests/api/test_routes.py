"""The HTTP API, on a split cluster that speculates."""

import json

import pytest

from tests.support.checkpoints import VOCAB
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree, split

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "seed": 5, "ignore_eos": True}
COMPLETION = {"prompt": "Hi", "max_tokens": 30, "seed": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(tiny):
    with split(tiny, f"{fixed_tree(tiny, 4, 1, 5)} --served-model-name tiny") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def plain(tiny):
    with colocated(tiny, PLAIN) as server:
        yield server


def test_chat_with_and_without_streaming(cluster, plain):
    full = cluster.ok("/v1/chat/completions", CHAT)
    *chunks, last = cluster.stream("/v1/chat/completions", CHAT | {"stream_options": {"include_usage": True}})
    assert full["choices"] == plain.ok("/v1/chat/completions", CHAT)["choices"]
    assert (full["object"], full["model"], last["object"]) == ("chat.completion", "tiny", "chat.completion.chunk")
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas[0]["role"] == "assistant"
    assert "".join(delta["content"] for delta in deltas) == full["choices"][0]["message"]["content"]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    for usage in (full["usage"], last["usage"]):
        assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (21, 30, 51)
    assert (last["choices"], last["usage"]["prompt_tokens_details"]) == ([], {"cached_tokens": 16})


def test_completions_take_text_ids_and_batches(cluster):
    singles = [cluster.ok("/v1/completions", COMPLETION | {"prompt": p})["choices"][0]["text"] for p in ("Hi", "Ho")]
    for prompts in (["Hi", "Ho"], [[39, 72], [39, 78]]):
        body = COMPLETION | {"prompt": prompts}
        assert [choice["text"] for choice in cluster.ok("/v1/completions", body)["choices"]] == singles
        choices = [chunk["choices"][0] for chunk in cluster.stream("/v1/completions", body)]
        assert ["".join(c["text"] for c in choices if c["index"] == i) for i in range(2)] == singles


def test_generate_streams_cumulatively_and_takes_lists(cluster):
    body = generate_body("Hi", 30)
    full = cluster.ok("/generate", body)
    events = list(cluster.stream("/generate", body))
    assert (events[-1]["text"], events[-1]["output_ids"]) == (full["text"], full["output_ids"])
    assert all(full["text"].startswith(event["text"]) for event in events)
    assert [event["meta_info"]["finish_reason"] for event in events[-2:]] == [None, {"type": "length", "length": 30}]
    params = [body["sampling_params"] | {"max_new_tokens": n} for n in (3, 5)]
    responses = cluster.ok("/generate", {"text": ["Hi", "Hi"], "sampling_params": params, "rid": ["a", "b"]})
    assert [(r["meta_info"]["id"], r["output_ids"]) for r in responses] == [
        ("a", full["output_ids"][:3]),
        ("b", full["output_ids"][:5]),
    ]


def test_stops_and_caps_at_every_offset_of_an_accepted_run(cluster, plain):
    def summary(server, **options):
        response = server.generate("Hello", **options)
        return response["text"], response["output_ids"], response["meta_info"]["finish_reason"]

    text, ids, _ = summary(plain)
    assert cluster.steps("Hello") == 5
    for offset in range(12):
        for options in ({"tokens": offset}, {"stop_token_ids": [ids[offset]]}, {"stop": text[offset : offset + 2]}):
            assert summary(cluster, **options) == summary(plain, **options)
            assert len(summary(plain, **options)[1]) < 24


BAD = [
    ("/generate", b'{"text": "a", "sampling_params": {"temperature": NaN}}', "sampling_params.temperature"),
    ("/generate", b'{"text": "\\ud800"}', "text"),
    ("/generate", b'{"text": ', "body"),
    ("/generate", b"\xff\xfe\xfd", "body"),
    ("/generate", b"[" * 100_000, "body"),
    ("/generate", [], "body"),
    ("/generate", {}, "text"),
    ("/generate", {"text": ""}, "text"),
    ("/generate", {"text": "a" * 512}, "text"),
    ("/generate", {"text": "a" * 10**6}, "text"),
    ("/generate", {"text": "a", "input_ids": [1]}, "text"),
    ("/generate", {"input_ids": []}, "input_ids"),
    ("/generate", {"input_ids": [[1], []]}, "input_ids"),
    ("/generate", {"input_ids": [VOCAB]}, "input_ids"),
    ("/generate", {"input_ids": [1, -1]}, "input_ids.1"),
    ("/generate", {"text": "a", "top_logprobs_num": 10**6}, "top_logprobs_num"),
    ("/generate", {"text": "a", "return_hidden_states": True}, "return_hidden_states"),
    ("/generate", generate_body("a", logit_bias={str(VOCAB): 1}), "logit_bias"),
    ("/generate", generate_body("a", min_new_tokens=99), "min_new_tokens"),
    ("/generate", generate_body("a", regex="(", ignore_eos=False), "regex"),
    ("/generate", generate_body("a", ebnf="root ::= ", regex="a"), "regex"),
    ("/generate", generate_body("a", ebnf="root ::= nothing", ignore_eos=False), "ebnf"),
    ("/generate", generate_body("a", json_schema='{"type": 7}', ignore_eos=False), "json_schema"),
    ("/generate", generate_body("a", json_schema="[" * 70 + "]" * 70, ignore_eos=False), "json_schema"),
    ("/generate", generate_body("a", json_schema={"title": "a" * 300_000}), "sampling_params.json_schema"),
    ("/generate", generate_body([[1]] * 100, n=100), "n"),
    ("/v1/chat/completions", CHAT | {"top_logprobs": 2}, "top_logprobs"),
    ("/v1/chat/completions", CHAT | {"tool_choice": "required"}, "tool_choice"),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ("/generate", {"text": ["a", "b"], "rid": ["x"]}, "rid"),
    ("/generate", generate_body("a", -1), "sampling_params.max_new_tokens"),
    ("/generate", generate_body("a", top_k=1.5), "sampling_params.top_k"),
    ("/generate", generate_body("a", stop_token_ids=[VOCAB]), "stop_token_ids"),
    ("/generate", generate_body("a", stop=["a"] * 100), "sampling_params.stop"),
    ("/generate", generate_body("a", regex="a+"), "ignore_eos"),
    ("/v1/completions", {}, "prompt"),
    ("/v1/completions", COMPLETION | {"top_p": 2}, "top_p"),
    ("/v1/completions", COMPLETION | {"seed": 2**64}, "seed"),
    ("/v1/completions", COMPLETION | {"n": 10**9}, "n"),
    ("/v1/completions", COMPLETION | {"stream": "yes"}, "stream"),
    ("/v1/chat/completions", {"messages": []}, "messages"),
    ("/v1/chat/completions", {"messages": [{"role": "wizard"}]}, "messages.0.role"),
    (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "messages.0.content.0.image_url",
    ),
    ("/v1/chat/completions", CHAT | {"top_logprobs": 10**9}, "top_logprobs"),
    ("/abort_request", {}, "rid"),
]


def test_bad_input_gets_a_400_that_names_the_field_and_disturbs_nobody(cluster, plain):
    bystander = cluster.stream("/generate", generate_body("Hi", 500))
    next(bystander)
    for path, body, field in BAD:
        status, response = cluster.call(path, body)
        assert status == 400, field
        assert response["error"]["param"] == field
        assert field in response["error"]["message"]
    assert list(bystander)[-1]["output_ids"] == plain.ids("Hi", 500)


def test_nulls_neutral_values_extras_and_our_own_responses_are_served(cluster):
    response = cluster.ok("/v1/chat/completions", CHAT)
    nulls = dict.fromkeys(["temperature", "stop", "n", "tools", "stream", "stream_options", "logit_bias", "model"])
    neutral = {"frequency_penalty": 0.0, "logprobs": False, "user": "u", "unheard_of": [1]}
    assert cluster.ok("/v1/chat/completions", CHAT | nulls | neutral)["choices"] == response["choices"]
    parts = {"role": "developer", "content": [{"type": "text", "text": "More"}]}
    cluster.ok(
        "/v1/chat/completions", CHAT | {"messages": [*CHAT["messages"], response["choices"][0]["message"], parts]}
    )
    assert cluster.ok("/generate", {"text": "a" * 500, "sampling_params": None})["meta_info"]["completion_tokens"] <= 12


def test_abort_ends_every_request_with_that_id(tiny):
    with split(tiny, "--max-running-requests 1") as cluster:
        cluster.intercept_reads(lambda read, pool, local: wait_until(lambda: aborted) and read())
        aborted = False
        body = generate_body(random_prompt(9), 500)
        connections = [cluster.send("/generate", body | {"rid": rid}) for rid in ("same", "same", "other")]
        wait_until(lambda: cluster.total("queued_requests") == 2)
        aborted = cluster.ok("/abort_request", {"rid": "same"}) == ""
        reasons = [json.load(c.getresponse())["meta_info"]["finish_reason"]["type"] for c in connections]
        assert reasons == ["abort", "abort", "length"]


@pytest.mark.parametrize("server", ["cluster", "plain"])
def test_information_routes(request, tiny, server):
    server = request.getfixturevalue(server)
    for path in ("/health", "/ready", "/health_generate"):
        assert server.call(path)[0] == 200
    assert server.ok("/v1/models")["data"][0]["id"] in ("tiny", tiny)
    assert server.ok("/get_model_info")["model_path"] == server.ok("/model_info")["tokenizer_path"] == tiny
    assert len(server.ok("/get_server_info")["internal_states"]) == 1
    assert "pdspec_held_pages{" in server.ok("/metrics")
    assert "/nowhere" in server.call("/nowhere")[1]["error"]["message"]


def test_the_body_that_sglangs_own_client_sends(cluster):
    params = {
        "max_new_tokens": 4,
        "min_new_tokens": 0,
        "n": 1,
        "stop": ["Question"],
        "stop_token_ids": [],
        "stop_regex": [],
        "top_k": -1,
        "frequency_penalty": 0.0,
        "regex": None,
        "json_schema": None,
        "spaces_between_special_tokens": True,
    }
    assert cluster.ok("/generate", {"text": "Hi", "sampling_params": params})["output_ids"]
