"""Workers as real processes, under load, while they are killed, stopped, drained and given other roles."""

import contextlib
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from pdspec.tiers import ledger
from pdspec.tiers.folder import SUBFOLDER
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.processes import Process

FAULTS = ("kill", "drain", "pause", "freeze")  # a frozen worker is not resumed until the balancer has given it up
_TOKEN = "a-cluster-token"
_RESTARTS_AT_ONCE = 2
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
    """Beside FAULTS there are "role", an operator's change, and "damage" and "removal", of the cache's `folder`.

    A fault does not wait for the restart of the last one's worker. None takes the last decode worker.
    """

    def __init__(self, model, flags, seed, counts=(2, 2), folder=None, auto_balance=False, has_survivor=False):
        """With `has_survivor`, the last worker is never killed."""
        super().__init__()
        self.counts = Counter()
        self.noticed = {"kill": [], "freeze": []}  # seconds
        self._random = random.Random(seed)
        self._folder = folder
        self._auto_balance = auto_balance
        self._command = (
            f"pdspec serve --model {model} {flags} --max-total-tokens 2048 --threads 1 --chunked-prefill-size 48 "
            f"--cluster-token {_TOKEN} --log-level warning"
        )
        if folder:
            self._command += f" --hicache-storage-dir {folder}"
        self._roles = ["prefill"] * counts[0] + ["decode"] * counts[1]
        self.workers = [self._start(role) for role in self._roles]
        self._mortal = range(len(self.workers) - has_survivor)
        self._restarts = {}  # a future for each worker that is away, by its index
        self._counting = threading.Lock()
        urls = " ".join(f"--{role} {worker.url}" for role, worker in zip(self._roles, self.workers, strict=True))
        # Faults come every few seconds here, so an innocent request can meet more of them than the default allows.
        command = f"pdspec lb {urls} --max-retries 6 --local-prefill-tokens 0 --cluster-token {_TOKEN}"
        command += " --log-level warning" + " --auto-balance" * auto_balance
        self.balancer = self.enter_context(Process(command, key=_TOKEN))
        self._restarter = ThreadPoolExecutor(_RESTARTS_AT_ONCE)
        self._loads = []

    def __exit__(self, *error):
        self._restarter.shutdown()  # first, so that no process starts after the rest have been ended
        return super().__exit__(*error)

    @contextlib.contextmanager
    def under_load(self, draw, clients, requests=0):
        """`draw(generator)` gives a body and its outputs. Afterwards every worker is back, and holds nothing."""
        self._wait_for_all()
        done = threading.Event()
        with ThreadPoolExecutor(clients) as pool:
            self._loads = [pool.submit(self._load, draw, random.Random(seed), done) for seed in range(clients)]
            try:
                yield
                wait_until(lambda: self.check_clients() or self.counts["requests"] >= requests, 300)
            finally:
                done.set()
        self.check_clients()
        self._wait_for_all()
        self.balancer.wait_idle(15)
        assert len(self.balancer.workers()) == len(self.workers)

        def is_forgotten():
            live = self.balancer.ok("/admin/requests")
            return not live["requests"] and not any(live["workers"].values())

        wait_until(is_forgotten)

    def check_clients(self):
        """Raises what any has met."""
        for load in self._loads:
            if load.done():
                load.result()

    def inflict(self, fault):
        time.sleep(self._random.uniform(0.1, 0.6))
        if fault in ("damage", "removal"):
            self._harm_folder(fault)
        else:
            victim = wait_until(lambda: self._choose_victim(fault), 180)
            if fault == "role":
                self._change_role(*victim)
            else:
                self._signal(fault, victim[0])
        self.counts[fault] += 1
        self.check_clients()

    def _load(self, draw, generator, done):
        while not done.is_set():
            body, expected = draw(generator)
            try:
                outputs = outputs_of(self._ask(body, streams=generator.random() < 0.5))
            except AssertionError as error:
                # The balancer may move the other decode worker just as one is struck. No response had begun.
                if not (self._auto_balance and "no workers can serve" in str(error)):
                    raise
                outcome = "refusals"
                time.sleep(0.5)
            else:
                assert outputs == expected, f"{body} gave {outputs}, and not {expected}"
                outcome = "requests"
            with self._counting:
                self.counts[outcome] += 1

    def _ask(self, body, streams):
        if not streams:
            return self.balancer.ok("/generate", body)
        last = {event.get("index", 0): event for event in self.balancer.stream("/generate", body)}
        assert not any("error" in event for event in last.values()), last
        return [last[choice] for choice in sorted(last)]

    def _choose_victim(self, fault):
        """A worker's index and role, or None if the fault has to wait."""
        self.check_clients()
        self._collect_restarts()
        is_harsh = fault in ("kill", "drain", "freeze")
        if is_harsh and len(self._restarts) >= _RESTARTS_AT_ONCE:
            time.sleep(0.2)
            return None
        serving = {each["url"]: each["role"] for each in self.balancer.workers() if each["state"] == "serving"}
        indices = [index for index in range(len(self.workers)) if index not in self._restarts]
        roles = {index: serving[url] for index in indices if (url := self.workers[index].url) in serving}
        spared = {"decode"} if list(roles.values()).count("decode") < 2 else set()
        if fault == "kill" and not self.counts["kill"]:  # so that even a short run has streams to carry on
            spared.add("prefill")
        victims = [(index, role) for index, role in roles.items() if role not in spared]
        victims = [victim for victim in victims if victim[0] in self._mortal or not is_harsh]
        if not victims:
            time.sleep(0.2)
            return None
        return self._random.choice(victims)

    def _signal(self, fault, index):
        worker = self.workers[index]

        def complaints():
            return self.balancer.log().count(f"The worker at {worker.url} is not usable")

        before = complaints()
        worker.process.send_signal({"kill": signal.SIGKILL, "drain": signal.SIGTERM}.get(fault, signal.SIGSTOP))
        began = time.monotonic()
        if fault in self.noticed:
            wait_until(lambda: complaints() > before)
            self.noticed[fault].append(time.monotonic() - began)
        if fault == "pause":
            time.sleep(self._random.uniform(0.2, 2))
        if fault == "pause" or (fault == "freeze" and self._random.random() < 0.5):
            worker.process.send_signal(signal.SIGCONT)
        else:
            self._restarts[index] = self._restarter.submit(self._restart, index, drains=fault == "drain")

    def _restart(self, index, drains):
        worker = self.workers[index]
        if drains:
            assert worker.process.wait(60) == 0
        worker.process.kill()
        worker.process.wait()
        self.workers[index] = self._start(self._roles[index], worker.port)
        self.workers[index].wait_ready()

    def _collect_restarts(self):
        for index in [index for index, restart in self._restarts.items() if restart.done()]:
            self._restarts.pop(index).result()

    def _change_role(self, index, role):
        """As an operator does it. The worker refuses the role until its requests have ended."""
        url = self.workers[index].url
        for change in ({"cordon": True}, {"role": "prefill" if role == "decode" else "decode"}):
            deadline = time.monotonic() + 120
            while (response := self.balancer.call("/admin/configure", {"url": url, **change}))[0] != 200:
                assert time.monotonic() < deadline, response
                time.sleep(0.1)

    def _harm_folder(self, fault):
        if fault == "removal":
            shutil.rmtree(self._folder, ignore_errors=True)  # the workers write on meanwhile
            return
        for path in (self._folder / SUBFOLDER).glob("*"):
            if path.name == ledger.NAME or self._random.random() < 0.7:
                continue
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                data = file.read()
                if not data:
                    continue
                offset = self._random.randrange(len(data))
                if self._random.random() < 0.5:
                    file.truncate(offset)
                else:
                    file.seek(offset)
                    file.write(bytes([data[offset] ^ 0x40]))

    def _start(self, role, port=None):
        return self.enter_context(Process(f"{self._command} --disaggregation-mode {role}", port))

    def _wait_for_all(self):
        for restart in self._restarts.values():
            restart.result()
        self.balancer.wait_ready()

        def all_paired():
            has_all = self.balancer.metric("workers") == len(self.workers)
            return has_all and not self.balancer.ok("/server_info")["problems"]

        wait_until(all_paired, 120)
