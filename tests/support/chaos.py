"""Two workers of each role as real processes, under load, while they are killed, stopped, drained and restarted."""

import contextlib
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.processes import Process

FAULTS = ("kill", "drain", "pause", "freeze")  # a frozen worker is not resumed until the balancer has given it up
_KINDS = [
    {},
    {"temperature": 1, "sampling_seed": 1, "n": 2, "frequency_penalty": 0.3},
    {"temperature": 0.8, "sampling_seed": 2, "regex": "([a-f]{3}, ){14}end", "ignore_eos": False},
]
BODIES = [
    generate_body(random_prompt(20 + 7 * i, i), 80, **_KINDS[i % 3]) | {"return_logprob": i % 2 == 0} for i in range(18)
]


def outputs_of(response):
    """For each choice, all that a fault must not change."""
    choices = response if isinstance(response, list) else [response]
    return [
        (
            choice["text"],
            choice["output_ids"],
            choice["meta_info"].get("output_token_logprobs"),
            choice["meta_info"]["finish_reason"],
        )
        for choice in choices
    ]


class Chaos(contextlib.ExitStack):
    def __init__(self, model, flags, seed):
        super().__init__()
        self.counts = Counter()
        self.noticed = {"kill": [], "freeze": []}  # seconds
        self._random = random.Random(seed)
        self._command = (
            f"pdspec serve --model {model} {flags} --max-total-tokens 2048 --threads 1 --chunked-prefill-size 48"
        )
        self._roles = ["prefill", "prefill", "decode", "decode"]
        self._workers = [self._start(role) for role in self._roles]
        urls = " ".join(f"--{role} {worker.url}" for role, worker in zip(self._roles, self._workers, strict=True))
        # Faults come every few seconds here, so an innocent request can meet more of them than the default allows.
        self.balancer = self.enter_context(Process(f"pdspec lb {urls} --max-retries 6 --local-prefill-tokens 0"))

    def run(self, expected, faults, requests, clients=6):
        self._wait_for_all_roles()
        done = threading.Event()
        with ThreadPoolExecutor(clients) as pool:
            loads = [pool.submit(self._load, expected, random.Random(seed), done, requests) for seed in range(clients)]
            try:
                for fault in faults:
                    # The first kill is of a decode worker.
                    is_first_kill = fault == "kill" and not self.counts["kill"]
                    lowest = 2 if is_first_kill else 0
                    self._inflict(fault, self._random.randrange(lowest, 4))
                    self.counts[fault] += 1
            finally:
                done.set()
            for load in loads:
                load.result()
        self.balancer.wait_idle(15)

    def _load(self, expected, generator, done, requests):
        while not done.is_set() or self.counts["requests"] < requests:
            index = generator.randrange(len(BODIES))
            if generator.random() < 0.5:
                response = self.balancer.ok("/generate", BODIES[index])
            else:
                last = {event.get("index", 0): event for event in self.balancer.stream("/generate", BODIES[index])}
                assert not any("error" in event for event in last.values()), last
                response = [last[choice] for choice in sorted(last)]
            assert outputs_of(response) == expected[index]
            self.counts["requests"] += 1

    def _inflict(self, fault, index):
        worker = self._workers[index]
        time.sleep(self._random.uniform(0.1, 0.6))
        worker.process.send_signal({"kill": signal.SIGKILL, "drain": signal.SIGTERM}.get(fault, signal.SIGSTOP))
        began = time.monotonic()
        if fault in self.noticed:
            wait_until(lambda: self.balancer.metric("workers") == 3)
            self.noticed[fault].append(time.monotonic() - began)
        if fault == "pause":
            time.sleep(self._random.uniform(0.2, 2))
        if fault == "pause" or (fault == "freeze" and self._random.random() < 0.5):
            worker.process.send_signal(signal.SIGCONT)
        else:
            if fault == "drain":
                assert worker.process.wait(30) == 0
            worker.process.kill()
            worker.process.wait()
            self._workers[index] = self._start(self._roles[index], worker.port)
        self._wait_for_all_roles()

    def _start(self, role, port=None):
        return self.enter_context(Process(f"{self._command} --disaggregation-mode {role} --log-level warning", port))

    def _wait_for_all_roles(self):
        self.balancer.wait_ready()

        def all_paired():
            return self.balancer.metric("workers") == 4 and not self.balancer.ok("/server_info")["problems"]

        wait_until(all_paired, 120)
