"""Tensor parallelism, as real processes."""

import contextlib
import signal

import torch

from tests.support import checkpoints, heads
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import colocated, fixed_tree
from tests.support.processes import HAS_NIXL, Process, gone

BODIES = [
    generate_body(random_prompt(length), 20, temperature=temperature, sampling_seed=1)
    for length, temperature in [(1, 0), (16, 20), (33, 0), (70, 20)]
]


def tokens_and_steps(responses):
    return [(response["output_ids"], response["meta_info"]["spec_verify_ct"]) for response in responses]


def test_kv_transfers_between_sizes_give_the_unsharded_tokens_and_steps(tmp_path):
    """The target's three KV heads split unevenly, and the head's one is on both ranks."""
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": True}
    target = checkpoints.save(tmp_path / "target", checkpoints.random_model(hidden_size=48, **sizes), torch.float32)
    layer = heads.LAYER | {"num_key_value_heads": 1, "hidden_size": 48}
    config = layer | {"draft_vocab_size": 201, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
    tensors = heads.random_tensors(layer, "midlayer", True, draft_vocab=201, target_hidden_size=48)
    flags = f"{fixed_tree(heads.save_head(tmp_path / 'head', config, tensors))} --disable-radix-cache"
    with colocated(target, flags) as server:
        expected = tokens_and_steps(server.all_at_once(BODIES))
    assert min(steps for _, steps in expected) < 12

    command = f"pdspec serve --model {target} {flags} --max-total-tokens 2048 --threads 1"
    command += f" --disaggregation-transfer-backend {'nixl' if HAS_NIXL else 'zmq'}"
    with contextlib.ExitStack() as stack:
        workers = {
            (role, size): stack.enter_context(Process(f"{command} --disaggregation-mode {role} --tp-size {size}"))
            for role in ("prefill", "decode")
            for size in (1, 2)
        }
        for worker in workers.values():
            worker.wait_ready()
        for prefill, decode in [(2, 1), (1, 2), (2, 2)]:
            urls = f"--prefill {workers['prefill', prefill].url} --decode {workers['decode', decode].url}"
            with Process(f"pdspec lb {urls}") as balancer:
                assert tokens_and_steps(balancer.wait_ready().all_at_once(BODIES)) == expected
                assert balancer.total("handoff_bytes") > 0 == balancer.total("handoff_failures")
                balancer.wait_idle()

        # Whichever rank dies, no rank is left behind.
        for worker, victim, number, status in [
            (workers["decode", 2], 1, signal.SIGKILL, 1),
            (workers["prefill", 2], 0, signal.SIGKILL, -signal.SIGKILL),
        ]:
            ranks = worker.family()
            assert len(ranks) == 2
            ranks[victim].send_signal(number)
            assert worker.process.wait(20) == status
            wait_until(lambda ranks=ranks: gone(ranks))
        assert "Rank 1 has died" in workers["decode", 2].log()


def test_a_standalone_draft_is_sharded_too_and_sigterm_stops_every_rank(tiny, tiny_draft):
    flags = f"{fixed_tree(tiny_draft)} --dtype float32 --speculative-algorithm STANDALONE"
    with Process(f"pdspec serve --model {tiny} {flags} --max-total-tokens 2048 --tp 2") as worker:
        with colocated(tiny, flags) as unsharded:
            expected = tokens_and_steps(unsharded.all_at_once(BODIES))
        assert tokens_and_steps(worker.wait_ready().all_at_once(BODIES)) == expected
        ranks = worker.family()
        worker.process.terminate()
        assert worker.process.wait(20) == 0
        assert gone(ranks)


def test_the_defaults_and_every_kind_of_option_reach_the_other_rank(tiny):
    options = {"regex": "[a-f]{9} and [a-f]{9}", "ignore_eos": False, "frequency_penalty": 0.5, "n": 2}
    body = generate_body(random_prompt(20), 30, **options) | {"return_logprob": True, "logprob_start_len": 0}
    with Process(f"pdspec serve --model {tiny} --dtype float32 --max-total-tokens 2048 --tp 2") as worker:
        with colocated(tiny, "--dtype float32") as unsharded:
            sharded = worker.wait_ready().ok("/generate", body)[1]
            expected = unsharded.ok("/generate", body)[1]
        assert sharded["text"] == expected["text"]
        logprobs = [response["meta_info"]["input_token_logprobs"][-1][0] for response in (sharded, expected)]
        assert abs(logprobs[0] - logprobs[1]) < 1e-3
