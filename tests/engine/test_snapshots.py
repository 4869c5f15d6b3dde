"""Where a hybrid model's requests resume: in chats, behind a shared system prompt, and after a KV transfer."""

import contextlib
import dataclasses
import shutil
import string

import pytest

from pdspec.core import messages as m
from pdspec.core.config import ModelSource
from pdspec.kernels.native import NativeKernels
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.template_traits import generation_prompt_len
from pdspec.text.tokenizer import Tokenizer
from tests.support import checkpoints, hybrids
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree, split
from tests.support.hybrids import from_http, request_of, responses
from tests.support.offline import start
from tests.support.processes import HAS_NIXL, Process

PAGE_SIZE = 16
DRAFTERS = "--speculative-algorithm MTP,NGRAM"
TURNS = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
KEEPS_ALL = TURNS + "{% if add_generation_prompt %}<s>assistant: {% endif %}"
DROPS_THOUGHTS = TURNS + "{% if add_generation_prompt %}<s>assistant: <think>{% endif %}"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return hybrids.write("qwen3-next", tmp_path_factory.getbasetemp())


def chat(server, thinks):
    """Ten turns. For each: the response, its prompt's length, how much was cached, and the tokens of its answer."""
    letters = checkpoints.byte_tokenizer().convert_tokens_to_ids(list(string.ascii_lowercase))
    messages = [{"role": "system", "content": "Be brief, and be kind. " * 40}]
    for turn in range(10):
        messages.append({"role": "user", "content": f"Question {turn}? " * (1 + turn % 3)})
        body = {"messages": messages, "max_tokens": 70 + 3 * turn, "temperature": 0.8, "seed": turn}
        response = server.ok("/v1/chat/completions", body | {"logit_bias": dict.fromkeys(letters, 100)})
        message = response["choices"][0]["message"]
        text = message["reasoning_content"] if thinks else message["content"]
        answer = text[30:] if thinks else text  # the first part stands for the thought
        messages.append({"role": "assistant", "content": answer})
        usage = response["usage"]
        yield text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], len(answer)


@pytest.mark.parametrize("route", ["split", "cached"])
@pytest.mark.parametrize("template", [DROPS_THOUGHTS, KEEPS_ALL], ids=["drops thoughts", "keeps all"])
def test_a_later_turn_computes_only_the_last_answer_its_new_tokens_and_two_pages(written, tmp_path, template, route):
    model = shutil.copytree(written.target, tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    thinks = template == DROPS_THOUGHTS
    with colocated(model, f"{PLAIN} --disable-radix-cache") as server:
        expected = [text for text, *_ in chat(server, thinks)]
    balancer = "--local-prefill-tokens 512" if route == "cached" else ""
    with split(model, f"{DRAFTERS} --no-speculative-adaptive", balancer=balancer) as cluster:
        texts, lengths, cached, answers = zip(*chat(cluster, thinks), strict=True)
        assert cluster.metric("placements_total", route=route) == (9 if route == "cached" else 10)
        assert cluster.total("handoff_failures") == 0
    assert list(texts) == expected
    for turn in range(1, 10):
        new_tokens = lengths[turn] - lengths[turn - 1] - answers[turn - 1] + thinks * len("<think>")
        # Only the worker that wrote an answer has its snapshot.
        answer = 0 if route == "cached" and not thinks else answers[turn - 1]
        assert lengths[turn] - cached[turn] <= answer + new_tokens + 2 * PAGE_SIZE


@pytest.mark.parametrize("chunk_size", [100, 4096])
@pytest.mark.parametrize("together", [False, True], ids=["in turn", "at once"])
def test_eight_requests_reuse_one_system_prompt_from_the_third_on(written, together, chunk_size):
    system = random_prompt(700)
    bodies = [generate_body(system + random_prompt(30 + 9 * i, i), 8) | {"return_logprob": True} for i in range(8)]
    with colocated(written.target, f"{PLAIN} --disable-radix-cache") as server:
        expected = list(map(from_http, server.all_at_once(bodies)))
    with split(written.target, f"{DRAFTERS} --chunked-prefill-size {chunk_size} --no-speculative-adaptive") as cluster:
        actual = cluster.all_at_once(bodies) if together else [cluster.ok("/generate", body) for body in bodies]
    assert list(map(from_http, actual)) == expected
    cached = [response["meta_info"]["cached_tokens"] for response in actual]
    assert (sorted(cached) if together else cached)[2:] == [700 // PAGE_SIZE * PAGE_SIZE] * 6


def test_a_response_leaves_one_snapshot_and_a_stop_token_does_not_spoil_it(written):
    """With overlap and trees, the device runs on past the stop token, and so may pass the next boundary."""
    config = written.config(tree=True)
    engine, _ = start(
        dataclasses.replace(config, device=dataclasses.replace(config.device, overlap=True)), NativeKernels(1)
    )
    (whole,) = responses(engine, [request_of(10, 150)])
    tokens = [token for token, _ in whole]
    assert len(engine._pool._snapshots) == 2
    for end in (end for end in range(50, 90) if tokens[end] not in tokens[:end]):
        engine.submit(m.Flush(""))
        responses(engine, [request_of(10, 150, stop_token_ids=(tokens[end],))])
        before = engine.stats.cached_tokens
        (rest,) = responses(engine, [request_of(random_prompt(10) + tokens[: end + 5], 4)])
        assert rest == whole[end + 5 : end + 9]
        assert engine.stats.cached_tokens - before == (10 + end) // 32 * 32


def test_a_prompt_that_lost_its_snapshot_renews_its_pages_too(written):
    engine, _ = start(written.config(), NativeKernels(1))
    pool = engine._pool
    request = request_of(41, 1)
    responses(engine, [request])
    pool.forget_snapshot(*pool._snapshots)
    responses(engine, [request_of(42, 1)])
    responses(engine, [request])
    pool.release(pool.acquire(pool.free + 5)[0])  # evicts what was used least recently
    responses(engine, [request])
    assert engine.stats.cached_tokens == 40


@pytest.mark.parametrize("cache", ["", "--disable-radix-cache"])
def test_the_samples_of_one_prompt_share_its_snapshot_on_the_decode_worker(written, cache):
    def body(seed, n):
        return generate_body(random_prompt(200), 40, temperature=1, sampling_seed=seed, n=n) | {"return_logprob": True}

    with colocated(written.target, PLAIN) as server:
        expected = [from_http(server.ok("/generate", body(seed, 1))) for seed in range(3)]
    with split(written.target, f"{DRAFTERS} --no-speculative-adaptive {cache}") as cluster:
        choices = cluster.ok("/generate", body(0, 3))
        assert cluster.metric("placements_total", route="sibling") == 2
    assert list(map(from_http, choices)) == expected
    assert [choice["meta_info"]["cached_tokens"] for choice in choices] == [0, 192, 192]


@pytest.mark.parametrize("states", [lambda _: (), lambda sent: (m.StatePages(sent[0].position, sent[0].pages * 2),)])
def test_a_transfer_without_a_whole_state_is_computed_on_the_decode_worker(written, monkeypatch, states, caplog):
    body = generate_body(random_prompt(50), 12) | {"return_logprob": True}
    with split(written.target, PLAIN) as cluster:
        expected = from_http(cluster.ok("/generate", body))
        cluster.ok("/flush_cache")
        kv = cluster.engines[0]._scheduler.kv
        send = kv.states_to_send
        monkeypatch.setattr(kv, "states_to_send", lambda sequence: states(send(sequence)))
        assert from_http(cluster.ok("/generate", body)) == expected
        assert cluster.total("handoff_failures") == 1
    assert "state" in caplog.text


@pytest.mark.parametrize(("prefill", "decode", "transport"), [(1, 2, "zmq"), (2, 1, "nixl")])
def test_a_state_crosses_between_parallel_layouts(written, prefill, decode, transport):
    """The second request resumes on the decode worker, from the snapshot that came with the first."""
    flags = f"{fixed_tree(written.draft)} {written.draft_flags} --page-size 8"
    body = generate_body(random_prompt(100), 30) | {"return_logprob": True}
    with colocated(written.target, flags) as server:
        tokens, logprobs = zip(*from_http(server.ok("/generate", body)), strict=True)

    command = f"pdspec serve --model {written.target} {flags} --max-total-tokens 2048 --threads 1"
    command += f" --disaggregation-transfer-backend {transport if HAS_NIXL else 'zmq'}"
    with contextlib.ExitStack() as stack:
        urls = ""
        for role, size in (("prefill", prefill), ("decode", decode)):
            worker = stack.enter_context(Process(f"{command} --disaggregation-mode {role} --tp-size {size}"))
            urls += f" --{role} {worker.url}"
        balancer = stack.enter_context(Process(f"pdspec lb {urls}")).wait_ready()
        for route in ("split", "cached"):
            actual_tokens, actual_logprobs = zip(*from_http(balancer.ok("/generate", body)), strict=True)
            assert actual_tokens == tokens
            assert actual_logprobs == pytest.approx(logprobs, abs=1e-4)
            assert balancer.metric("placements_total", route=route) == 1
        assert balancer.total("handoff_failures") == 0
        balancer.wait_idle()


@pytest.mark.parametrize(
    ("template", "length"),
    [
        ("", 0),
        (checkpoints.TEMPLATE, 0),  # it ends every text alike
        (DROPS_THOUGHTS, 1 + len("assistant: <think>")),
        (TURNS + "{% if add_generation_prompt %}<s>{{ '<think></think>' if enable_thinking is false }}{% endif %}", 16),
    ],
)
def test_the_generation_prompt_is_the_longest_that_the_template_writes(written, template, length):
    source = ModelSource(written.target)
    assets = dataclasses.replace(load_text_assets(source, source, None), chat_template=template)
    assert generation_prompt_len(Tokenizer(assets)) == length
