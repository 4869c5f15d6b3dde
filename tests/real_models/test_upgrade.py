"""This commit beside the last release's real processes."""

import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.release.checkout import RELEASE_ENV, python_of, release_checkout
from tests.release.deployment import recorded, write_checkpoint, write_target
from tests.support import language
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import fixed_tree
from tests.support.processes import Process

pytestmark = pytest.mark.timeout(900)  # the first test builds the release

TOKEN = "a-cluster-token"
IDENTITY = ("dtype", "config", "weights", "tokenizer")
LONG = [generate_body(random_prompt(40, seed), 2000, temperature=2.0, sampling_seed=seed) for seed in range(4)]
SHORT = [generate_body(random_prompt(50, seed), 16, temperature=seed % 2, sampling_seed=seed) for seed in range(4)]


@pytest.fixture(scope="module")
def versions():
    """How `Process` starts each."""
    return {
        "old": {"python": python_of(release_checkout()), "env": RELEASE_ENV},
        "new": {"python": sys.executable},
    }


def tokens_of(responses):
    return [response["output_ids"] for response in responses]


def problems(balancer):
    return "\n".join(balancer.ok("/server_info")["problems"])


@contextlib.contextmanager
def steady_traffic(balancer, expected):
    """Short requests, one after another, until the block ends. Every one must get the right tokens."""
    done = threading.Event()

    def send():
        while not done.is_set():
            assert tokens_of(balancer.ok("/generate", body) for body in SHORT) == expected

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield
        finally:
            done.set()
        sending.result()


@pytest.mark.parametrize("balancer_version", ["new", "old"])
def test_two_versions_serve_as_two_models_and_the_old_one_drains_without_loss(versions, balancer_version, tmp_path):
    target = write_target(tmp_path / "target")
    head = write_checkpoint(tmp_path / "head", recorded("head"))
    serve = (
        f"pdspec serve --model {target} --speculative-draft-model-path {head} --max-total-tokens 16384 --threads 1 "
        "--drain-timeout 300"
    )
    with contextlib.ExitStack() as stack:

        def start(command, version):
            process = Process(f"{command} --cluster-token {TOKEN}", key=TOKEN, **versions[version])
            return stack.enter_context(process)

        old_prefill = start(f"{serve} --disaggregation-mode prefill", "old")
        old_decode = start(f"{serve} --disaggregation-mode decode", "old")
        old_prefill.wait_ready()
        old_decode.wait_ready()
        lb = f"pdspec lb --prefill {old_prefill.url} --decode {old_decode.url} --local-prefill-tokens 0"
        balancer = start(f"{lb} --no-prefill-fallback", balancer_version).wait_ready()
        # Only now, so that they find the cost cache that the old decode worker has written.
        new_prefill = start(f"{serve} --disaggregation-mode prefill", "new")
        new_decode = start(f"{serve} --disaggregation-mode decode", "new")
        expected_long = tokens_of(balancer.all_at_once(LONG))
        expected_short = tokens_of(balancer.all_at_once(SHORT))

        old_identity, new_identity = (
            [worker.wait_ready().ok("/server_info")["fingerprint"][field] for field in IDENTITY]
            for worker in (old_decode, new_decode)
        )
        assert old_identity != new_identity

        # A new decode worker does not read from an old prefill worker, so alone it serves nothing.
        balancer.ok("/admin/add_worker", {"url": new_decode.url})
        wait_until(
            lambda: f"prefill {old_prefill.url} and decode {new_decode.url} are not paired" in problems(balancer)
        )
        assert tokens_of(balancer.all_at_once(SHORT)) == expected_short
        assert new_decode.total("decode_steps") == 0

        balancer.ok("/admin/add_worker", {"url": new_prefill.url})
        wait_until(
            lambda: f"prefill {new_prefill.url} and decode {old_decode.url} are not paired" in problems(balancer)
        )
        wait_until(lambda: len(problems(balancer).splitlines()) == 2)

        # Long streams start on the old pair. The new pair then has the least load, and takes the short requests.
        balancer.ok("/admin/configure", {"url": new_decode.url, "cordon": True})
        wait_until(lambda: "cordoned" in problems(balancer))
        streams = [balancer.stream("/generate", body) for body in LONG]
        for stream in streams:
            next(stream)
        balancer.ok("/admin/configure", {"url": new_decode.url, "cordon": False})
        with steady_traffic(balancer, expected_short):
            wait_until(lambda: new_decode.total("decode_steps"))
            old_prefill.process.terminate()
            old_decode.process.terminate()
            wait_until(lambda: f"{old_decode.url}: it is draining" in problems(balancer))
            assert old_decode.total("running_requests") >= len(LONG)

            last_events = [list(stream)[-1] for stream in streams]
            assert tokens_of(last_events) == expected_long
            assert [event["meta_info"]["failovers"] for event in last_events] == [0] * len(LONG)
            assert old_prefill.process.wait(60) == 0
            assert old_decode.process.wait(60) == 0

        assert tokens_of(balancer.all_at_once(SHORT)) == expected_short
        balancer.wait_idle()
        assert new_decode.total("handoff_bytes") > 0
        assert new_decode.total("handoff_failures") == 0
        assert balancer.metric("answers_total", outcome="error") == 0
        for process in (balancer, old_prefill, old_decode, new_prefill, new_decode):
            assert "Traceback" not in process.log()
            assert "ERROR" not in process.log()


def test_a_head_trained_by_the_release_is_accepted_at_the_same_steps(versions, learned, tmp_path):
    prompts = language.write_prompts(tmp_path / "prompts.jsonl", 300)
    train = (
        f"pdspec train-draft --model {learned} --data {prompts} --output {tmp_path}/head --threads 1 "
        "--max-new-tokens 48 --epochs 2 --batch-tokens 128"
    )
    subprocess.run([versions["old"]["python"], "-m", *train.split()], env=os.environ | RELEASE_ENV, check=True)
    bodies = [
        generate_body(prompt, 40, temperature=seed % 2 * 3.0, sampling_seed=seed) | {"return_step_lengths": True}
        for seed, prompt in enumerate(language.prompts(16, seed=1, longest=34))
    ]

    def tokens_and_steps(server):
        return [(each["output_ids"], each["meta_info"]["step_lengths"]) for each in server.all_at_once(bodies)]

    flags = f"--model {learned} {fixed_tree(tmp_path / 'head', 3, 2, 6)} --max-total-tokens 2048 --threads 1"
    with Process(f"pdspec serve {flags}", **versions["old"]) as old, Process(f"pdspec up {flags}") as new:
        assert tokens_and_steps(new.wait_for_all_roles()) == tokens_and_steps(old.wait_ready())
        assert new.total("decode_tokens") > 2 * new.total("decode_steps")
        assert new.total("handoff_bytes") > 0
