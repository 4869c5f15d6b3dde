"""`pdspec up` on a small real model."""

import signal

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import SMOL
from tests.support.client import generate_body, wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree
from tests.support.processes import HAS_NIXL, Process, gone

QUESTIONS = ["Why is the sky blue?", "Repeat this list twice: red, green, blue, amber, violet.", "Write a haiku."]
SMALL = "--max-total-tokens 2048"


def test_float32_through_the_split_equals_transformers_and_ctrl_c_leaves_nothing():
    with Process(f"pdspec up --model {SMOL} --dtype float32 {SMALL}") as cluster:
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        oracle = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        cluster.wait_for_all_roles()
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

        processes = cluster.family()
        balancer, *workers = processes
        for worker in workers:
            is_prefill = "--disaggregation-mode=prefill" in worker.cmdline()
            assert (worker.nice() > balancer.nice()) == is_prefill
        cluster.process.send_signal(signal.SIGINT)
        assert cluster.process.wait(30) == 0
        assert len(processes) == 3
        assert gone(processes)
        assert not any(word in cluster.log() for word in ("Traceback", "leaked", "ERROR", "WARN"))


def test_a_real_model_in_its_own_dtype_keeps_the_promise():
    bodies = [generate_body(q, 40, temperature=t, sampling_seed=1) for q in QUESTIONS for t in (0, 0.8)]
    with Process(f"pdspec up --model {SMOL} {fixed_tree(SMOL, 2, 2, 4)} --max-total-tokens 160") as cluster:
        with colocated(SMOL, f"{PLAIN} {SMALL}") as plain:
            expected = [plain.ok("/generate", body)["output_ids"] for body in bodies]
        assert [response["output_ids"] for response in cluster.wait_for_all_roles().all_at_once(bodies)] == expected
        assert cluster.total("preemptions") > 0
        cluster.wait_idle()

        processes = cluster.family()
        cluster.process.kill()
        wait_until(lambda: gone(processes))
