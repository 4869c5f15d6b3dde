"""`pdspec.Engine` responds as a cluster does, and leaves its caller as it found it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import pdspec
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import split
from tests.support.processes import gone

FLAGS = {"max_total_tokens": 8192, "threads": 1, "max_running_requests": 16}
GREEDY = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
HOT = GREEDY | {"temperature": 0.7, "top_p": 0.9, "sampling_seed": 5, "logprobs_after_temperature": True}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
# These differ between any two requests, or with how tokens were grouped into steps.
VARYING = ("id", "created", "seconds", "latency", "cached_tokens")


@pytest.fixture(scope="module")
def engine(tiny):
    with pdspec.Engine(model_path=tiny, speculative_algorithm="NGRAM", speculative_adaptive=False, **FLAGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def cluster(tiny):
    with split(tiny) as cluster:
        yield cluster


def steady(value):
    """With the names of all fields, and the values of those that do not vary."""
    if isinstance(value, list):
        return list(map(steady, value))
    if not isinstance(value, dict):
        return value
    return {name: name.endswith(VARYING) or "spec_" in name or steady(item) for name, item in value.items()}


def test_generate_responds_as_a_split_cluster_does(engine, cluster):
    fields = {"return_logprob": [True, False], "top_logprobs_num": 2, "logprob_start_len": 1}
    params = [HOT | {"n": 2}, GREEDY | {"logit_bias": {"65": 3}}]
    expected = cluster.ok("/generate", {"text": ["one", "two"], "sampling_params": params} | fields)
    assert len(expected) == 3
    assert steady(engine.generate(["one", "two"], params, **fields)) == steady(expected)

    ids = random_prompt(9)
    expected = steady(cluster.ok("/generate", {"input_ids": ids, "sampling_params": HOT}))
    assert steady(engine.generate(input_ids=ids, sampling_params=HOT)) == expected
    assert steady(engine.generate(np.array([ids]), HOT)) == [expected]
    assert engine.generate([]) == []


def test_chat_responds_as_a_split_cluster_does(engine, cluster):
    conversations = [[{"role": "user", "content": text}] for text in ("tea?", "thé ?")]
    fields = {"max_tokens": 12, "seed": 3, "n": 2, "logprobs": True, "return_token_ids": True}
    expected = [cluster.ok("/v1/chat/completions", fields | {"messages": each}) for each in conversations]
    assert len(expected[0]["choices"][0]["token_ids"]) > 1
    assert steady(engine.chat(conversations, **fields)) == steady(expected)

    fields = {"max_tokens": 80, "temperature": 0, "tools": TOOLS, "tool_choice": "required"}
    expected = cluster.ok("/v1/chat/completions", fields | {"messages": conversations[0]})
    assert expected["choices"][0]["message"]["tool_calls"]
    assert steady(engine.chat(conversations[0], **fields)) == steady(expected)


def test_a_batch_has_no_limit_keeps_its_order_and_shows_progress(engine, capsys):
    prompts = [[1] * (1 + index % 7) for index in range(1100)]
    responses = engine.generate(prompts, {"max_new_tokens": 1})
    assert [response["meta_info"]["prompt_tokens"] for response in responses] == list(map(len, prompts))
    assert "1100/1100" in capsys.readouterr().err
    engine.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert not capsys.readouterr().err


def test_it_works_inside_a_running_loop(engine):
    async def cell():
        return engine.generate("a", GREEDY)

    assert len(asyncio.run(cell())["output_ids"]) == 12


def test_a_bad_prompt_is_named_and_stops_only_its_batch(engine):
    prompts = ["a", [1] * 600, "b"]
    with pytest.raises(pdspec.RequestError, match=r"(?s)context length.*index 1"):
        engine.generate(prompts, GREEDY | {"max_new_tokens": 500})
    assert not engine._runner._frontend.live
    results = engine.generate(prompts, GREEDY | {"n": 2}, return_exceptions=True)
    assert [isinstance(result, dict) for result in results] == [True, True, False, False, True, True]


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"temperature": 0}, "temperature"),
        ({"sampling_params": {"max_tokens": 1}}, "max_tokens"),
        ({"sampling_params": {"top_p": 2}}, "sampling_params.top_p"),
        ({"sampling_params": [{}, {}]}, "sampling_params"),
        ({"sampling_params": {"stop": {"a"}}}, "sampling_params"),
        ({"stream": True}, "stream"),
        ({"input_ids": [1]}, "prompt"),
    ],
)
def test_a_bad_argument_is_refused_by_name(engine, arguments, field):
    with pytest.raises(pdspec.RequestError) as refusal:
        engine.generate("a", **arguments)
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("keywords", "problem"),
    [
        ({"port": 30000}, "--port is for a server"),
        ({"disaggregation_mode": "prefill"}, "--disaggregation-mode is for a server"),
        ({"disable_radix_cahce": False}, "did you mean --disable-radix-cache"),
        ({"tp_size": 0}, "--tp-size"),
        ({"tp_size": 2, "nnodes": 2}, "--nnodes is for a server"),
        ({"model_path": "/no/such/folder"}, "/no/such/folder"),
    ],
)
def test_a_bad_keyword_is_refused_by_name(tiny, keywords, problem):
    before = set(psutil.Process().children())
    with pytest.raises(pdspec.ConfigError, match=problem):
        pdspec.Engine(**{"model_path": tiny} | keywords)
    assert set(psutil.Process().children()) <= before


def test_a_dead_worker_is_an_error_and_leaves_no_thread(tiny):
    before = set(threading.enumerate())
    engine = pdspec.Engine(model_path=tiny, speculative_algorithm="NONE", **FLAGS)
    worker = psutil.Process(engine._runner._process.pid)
    assert not worker.net_connections("inet")

    def kill_in_mid_batch():
        wait_until(lambda: engine._runner._frontend.live)
        worker.kill()

    killer = threading.Thread(target=kill_in_mid_batch)
    killer.start()
    with pytest.raises(pdspec.PdspecError, match="has died, with status -9"):
        engine.generate(["a"] * 999, GREEDY | {"max_new_tokens": 500}, return_exceptions=True)
    killer.join()
    engine.shutdown()
    assert set(threading.enumerate()) <= before
    with pytest.raises(pdspec.PdspecError, match="closed"):
        engine.generate("a")


SCRIPT = """
import json, logging, os, signal, sys
import pdspec
assert not {"torch", "grpc", "fastapi"} & set(sys.modules)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

def state():
    loggers = [(each.level, each.handlers[:]) for each in map(logging.getLogger, (None, "pdspec"))]
    return loggers, list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD))), dict(os.environ)

before = state()
engine = pdspec.Engine(model_path=sys.argv[1], tp_size=2, speculative_algorithm="NONE", max_total_tokens=8192)
params = {"max_new_tokens": 12, "temperature": 0, "ignore_eos": True}
try:
    engine.generate(["a"] * 999, params | {"max_new_tokens": 500})
except KeyboardInterrupt:
    print(json.dumps(engine.generate("a", params)["output_ids"]))
assert not engine._runner._frontend.live
assert state() == before and "torch" not in sys.modules
"""


def test_a_program_outlives_ctrl_c_and_ends_cleanly_without_closing_its_two_ranks(tiny, cluster, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as stderr:
        command = [sys.executable, "-c", SCRIPT, tiny]
        program = psutil.Popen(command, stdout=subprocess.PIPE, stderr=stderr, process_group=0)
    try:
        wait_until(lambda: log.read_text().count("0/999") or program.poll() is not None, 120)
        ranks = program.children(recursive=True)
        os.killpg(program.pid, signal.SIGINT)  # as a terminal does
        output, _ = program.communicate(timeout=60)
    finally:
        if program.poll() is None:
            program.kill()
    assert program.returncode == 0, log.read_text()
    assert len(ranks) == 2 and gone(ranks)
    assert "Traceback" not in log.read_text()
    assert json.loads(output) == cluster.ok("/generate", generate_body("a", 12))["output_ids"]
