"""Agents' traffic through a split cluster that speculates."""

import json
from pathlib import Path

import pytest

import pdspec
from pdspec.core.messages import Tokens
from tests.support import checkpoints
from tests.support.client import wait_until
from tests.support.cluster import fixed_tree, split
from tests.support.dialects import CHAT, DIALECTS, tool
from tests.support.scripted import VOCAB, marker_tokenizer, parse_events
from tests.support.templates import AGENT

NOTE = {"type": "string", "pattern": "^[a-z]{300}$"}
SAMPLING = {"temperature": 0.9, "seed": 3, "return_token_ids": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    checkpoints.save(folder, checkpoints.random_model(vocab_size=VOCAB, max_position_embeddings=8192))
    marker_tokenizer().save_pretrained(folder)
    Path(folder, "chat_template.jinja").write_text(AGENT)
    return str(folder)


@pytest.fixture(scope="module")
def cluster(model):
    with split(
        model, f"{fixed_tree(model)} --max-total-tokens 32768", balancer="--local-prefill-tokens 256"
    ) as cluster:
        yield cluster


def token_ids(response):
    return response["prompt_token_ids"], response.get("choices", [response])[0]["token_ids"]


def second_turn(dialect):
    """A history with a thought, a call and its result. The response thinks for a few tokens, and then calls."""
    body = dialect.body("Note é", [tool("note", {"text": NOTE})], "Be brief", thinking=True, limit=600, required=True)
    call = {"name": "note", "arguments": '{"text": "a"}'}
    response = {
        "choices": [{"message": {"role": "assistant", "tool_calls": [{"id": "c1", "function": call}]}}],
        "output": [{"type": "function_call", "call_id": "c1"} | call],
        "content": [{"type": "tool_use", "id": "c1", "name": "note", "input": {"text": "a"}}],
    }
    body[dialect.turns_field] += dialect.answer(response, "Noted")
    end_think = marker_tokenizer().convert_tokens_to_ids("</think>")
    return body | SAMPLING | {"chat_template_kwargs": {"opens": True}, "logit_bias": {str(end_think): 3}}


@pytest.fixture(scope="module")
def expected(model):
    """From `pdspec.Engine`, with no speculation."""
    with pdspec.Engine(model_path=model, speculative_algorithm="NONE", max_total_tokens=4096, threads=1) as engine:
        response = engine.chat(**second_turn(CHAT))
    reply = CHAT.read(response)
    assert reply.reasoning and len(json.loads(reply.calls[0][1])["text"]) == 300
    return token_ids(response), reply


@pytest.mark.parametrize("dialect", DIALECTS)
def test_one_conversation_gives_the_same_tokens_in_every_dialect(cluster, expected, dialect):
    dialect = DIALECTS[dialect]
    response = cluster.ok(dialect.path, second_turn(dialect))
    assert (token_ids(response), dialect.read(response)) == expected
    assert response["pdspec"][0]["spec_accept_length"] > 1.2


def silence_first_decoder(cluster, after_tokens):
    """It sends no more than so many tokens, however fast it is. The list then has its index."""
    silent = []
    sent = []
    for index, engine in enumerate(cluster.engines[1:], 1):

        def send(events, index=index, forward=engine.on_events):
            if not silent and len(sent) > after_tokens:
                silent.append(index)
            if index not in silent:
                sent.extend(token for event in events if isinstance(event, Tokens) for token in event.tokens)
                forward(events)

        engine.on_events = send
    return silent


@pytest.mark.parametrize("dialect", DIALECTS)
def test_also_when_decode_is_killed_in_the_middle_of_a_call(model, expected, dialect):
    dialect = DIALECTS[dialect]
    (_, tokens), reply = expected
    with split(model, fixed_tree(model), counts=(1, 2)) as cluster:
        silent = silence_first_decoder(cluster, after_tokens=len(tokens) - 150)
        connection = cluster.send(dialect.path, second_turn(dialect) | {"stream": True})
        cluster.kill(wait_until(lambda: silent)[0])
        events = parse_events(connection.getresponse())
        connection.close()
    assert dialect.assemble(events) == reply
    last = next(event for event in reversed([*events, events[-1].get("response", {})]) if "pdspec" in event)
    assert last["pdspec"][0]["failovers"] == 1
    streamed = [token for event in events for token in event.get("choices", [{}])[0].get("token_ids", ())]
    assert (streamed or last["token_ids"]) == tokens


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_turn_of_a_tool_loop_finds_the_previous_prompt_cached(cluster, dialect):
    """Decode computes a short result itself, and a long one goes to prefill."""
    name, dialect = dialect, DIALECTS[dialect]
    step = tool("step", {"n": {"enum": [1, 2, 3]}})
    body = dialect.body("Go on", [step], system=name, required=True) | {"cache_salt": name}
    previous = 0
    for turn in range(20):
        response = cluster.ok(dialect.path, body)
        total, cached = dialect.prompt_tokens(response)
        assert cached >= 0.9 * previous, turn
        previous = total
        body[dialect.turns_field] += dialect.answer(response, f"{turn} " * (150 if turn % 7 == 6 else 2))
    assert cluster.metric("placements_total", route="cached") > 10


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_cap_over_the_context_is_served_until_the_context_fills(cluster, dialect):
    dialect = DIALECTS[dialect]
    response = cluster.ok(dialect.path, dialect.body("a" * 8150, limit=32000) | SAMPLING | {"ignore_eos": True})
    assert dialect.read(response).finish == "length"
    assert sum(map(len, token_ids(response))) == 8192


def test_tenants_with_other_keys_share_no_cache(cluster):
    body = CHAT.body("Tenants " * 10, limit=2)
    keys = [("", "a"), ("", "b"), ("a", ""), ("a", "b"), ("ab", ""), ('["a", "b"]', ""), ("a", "b")]
    responses = [cluster.ok(CHAT.path, body | {"cache_salt": salt, "extra_key": key}) for salt, key in keys]
    assert [CHAT.prompt_tokens(response)[1] > 0 for response in responses] == [False] * 6 + [True]
