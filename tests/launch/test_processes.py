"""The commands as a user runs them: real processes, and a real model."""

import contextlib
import signal
import socket

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import SMOL
from tests.support.client import Client, generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree
from tests.support.processes import HAS_NIXL, TRANSPORTS, Process, gone

QUESTIONS = ["Why is the sky blue?", "Repeat this list twice: red, green, blue, amber, violet.", "Write a haiku."]
SMALL = "--max-total-tokens 2048"


def test_float32_through_the_split_equals_transformers_and_ctrl_c_leaves_nothing():
    with Process(f"pdspec up --model {SMOL} --dtype float32 {SMALL}") as cluster:
        tokenizer, oracle = (
            AutoTokenizer.from_pretrained(SMOL),
            AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        )
        cluster.wait_whole()
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            expected = oracle.generate(**prompt, do_sample=False, max_new_tokens=32)[0, prompt["input_ids"].shape[1] :]
            assert cluster.ids(prompt["input_ids"][0].tolist(), 32, ignore_eos=False) == expected.tolist()
            chat = cluster.ok("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 32})
            assert chat["choices"][0]["message"]["content"] == tokenizer.decode(expected, skip_special_tokens=True)
        decode = cluster.workers()[1]
        assert decode["transfer_backend"] == ("nixl" if HAS_NIXL else "zmq")
        assert decode["handoff_bytes"] > 0 == decode["handoff_failures"]
        assert f"curl {cluster.url}/v1/chat/completions" in cluster.log()
        assert f"KV transport: {decode['transfer_backend']}" in cluster.log()

        family = cluster.family()
        assert [process.nice() > family[0].nice() for process in family[1:]] == [
            "--disaggregation-mode=prefill" in process.cmdline() for process in family[1:]
        ]
        cluster.process.send_signal(signal.SIGINT)
        assert cluster.process.wait(30) == 0
        assert len(family) == 3
        assert gone(family)
        assert not any(word in cluster.log() for word in ("Traceback", "leaked", "ERROR", "WARN"))


def test_a_real_model_in_its_own_dtype_keeps_the_promise():
    bodies = [generate_body(q, 40, temperature=t, sampling_seed=1) for q in QUESTIONS for t in (0, 0.8)]
    with Process(f"pdspec up --model {SMOL} {fixed_tree(SMOL, 2, 2, 4)} --max-total-tokens 160") as cluster:
        with colocated(SMOL, f"{PLAIN} {SMALL}") as plain:
            expected = [plain.ok("/generate", body)["output_ids"] for body in bodies]
        assert [reply["output_ids"] for reply in cluster.wait_whole().all_at_once(bodies)] == expected
        assert cluster.total("preemptions") > 0
        cluster.wait_idle()

        family = cluster.family()
        cluster.process.kill()
        wait_until(lambda: gone(family))


def test_a_failed_start_leaves_nothing(tiny):
    with Process(f"pdspec up --model {tiny} --context-length 9999") as cluster:
        family = wait_until(lambda: len(cluster.family()) == 3 and cluster.family())
        assert cluster.process.wait(60) == 1
        assert gone(family)
        assert "--context-length is 9999" in cluster.log()
        assert "Traceback" not in cluster.log()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_three_commands_in_any_order_and_a_worker_that_restarts(tiny, tmp_path, transport):
    worker = f"pdspec.launch_server --model {tiny} {SMALL} --api-key k --disaggregation-transfer-backend {transport}"
    no_hub = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    prompt = random_prompt(50)
    with contextlib.ExitStack() as stack, colocated(tiny, PLAIN) as plain:
        prefill, decode = (
            stack.enter_context(Process(f"{worker} --disaggregation-mode {role}", key="k"))
            for role in ("prefill", "decode")
        )
        command = f"pdspec.mini_lb --prefill {prefill.url} --decode {decode.url} --api-key k"
        balancer = stack.enter_context(Process(command, key="k", env=no_hub)).wait_ready()
        assert balancer.ids(prompt) == plain.ids(prompt)
        assert not any(f" {module}\n" in balancer.log() for module in ("torch", "transformers", "huggingface_hub"))
        assert [Client(server.url, "wrong").call("/server_info")[0] for server in (balancer, decode)] == [401, 401]
        assert "balancer" in decode.call("/generate", generate_body(prompt))[1]["error"]["message"]
        for port in (balancer.port, decode.port, decode.ok("/server_info")["grpc_port"]):
            with socket.create_connection(("127.0.0.1", port)) as noise:
                noise.sendall(bytes(range(256)))

        prefill.process.kill()
        wait_until(lambda: prefill.url in str(balancer.ok("/server_info")["problems"]), 1)
        assert balancer.ids(prompt[1:]) == plain.ids(prompt[1:])
        assert balancer.metric("placements_total", route="no_prefill") == 1
        stack.enter_context(Process(f"{worker} --disaggregation-mode prefill", prefill.port))
        wait_until(lambda: not balancer.ok("/server_info")["problems"], 60)
        assert balancer.ids(prompt[::-1]) == plain.ids(prompt[::-1])
        assert balancer.metric("placements_total", route="split") == 2
        assert balancer.total("handoff_failures") == 0

        stack.callback(balancer.send("/generate", generate_body([[i] for i in range(200)], 500)).close)
        wait_until(lambda: decode.total("running_requests"))
        balancer.process.kill()
        decode.wait_idle()
        decode.process.terminate()
        assert decode.process.wait(30) == 0


def test_a_colocated_server_with_dummy_weights_and_a_fixed_seed(tiny):
    command = f"pdspec serve --model {tiny} --load-format dummy --random-seed 1"
    with Process(command) as first, Process(command) as second:
        answers = [[server.wait_ready().ids("Hi", temperature=1) for _ in range(2)] for server in (first, second)]
        assert answers[0] == answers[1]
        assert answers[0][0] != answers[0][1]
        assert first.ok("/server_info")["kv_pages"]["total"] > 1000
