"""`python -m benchmarks.cluster chaos`: every kind of fault, on a cluster that has every feature on.

Five workers share a cache folder, behind a balancer with --auto-balance. It fails unless every response is that of one
undisturbed server with no draft, nothing stays held, memory is flat, and the features were really used.
"""

import contextlib
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.support import hybrids
from tests.support.chaos import BODIES, Chaos, outputs_of
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree

# Conformance cases: FP8 experts with a standalone draft, and a Qwen3-Next with experts and its MTP layer.
MODELS = {"chaos": "qwen3-moe-fp8", "chaos-hybrid": "qwen3-next"}

_WEIGHTS = {"kill": 24, "drain": 10, "freeze": 4, "pause": 20, "role": 16, "damage": 20, "removal": 6}
_CLIENTS = 8
_FOLDER_BYTES = 30 * 10**6
_PHASE_SECONDS = 45  # of mostly long prompts, and then of mostly long answers
_LEAST_SECONDS = 60  # so that even a few faults leave memory a time in which to be flat
_EXTRA_SECONDS = 240  # for which the load goes on after the faults, if some feature is yet to be used
_MEMORY_GROWTH = 0.05
_HANDLE_GROWTH = 0.25  # descriptors and threads come and go with the peers

# Each returns after the pools, of 2,048 tokens, have forgotten it.
_HISTORIES = [generate_body(random_prompt(380, seed), 6) | {"return_logprob": True} for seed in range(24)]
# So hot that even a random MTP layer is accepted. Their logprobs are raw, and so still show any wrong KV.
_HOT = [
    generate_body(random_prompt(30, seed), 80, temperature=100, sampling_seed=seed) | {"return_logprob": True}
    for seed in range(3)
]


class Usage(NamedTuple):
    megabytes: float
    descriptors: int
    threads: int


class Traffic:
    def __init__(self, model: str, flags: str) -> None:
        with colocated(model, f"{flags} {PLAIN}") as plain:
            self._prompts, self._answers = (
                list(zip(bodies, map(outputs_of, plain.all_at_once(bodies)), strict=True))
                for bodies in (_HISTORIES, BODIES + _HOT)
            )
        self._began: float | None = None

    def draw(self, generator: random.Random) -> tuple[dict[str, Any], list]:
        self._began = self._began or time.monotonic()
        is_prompts = (time.monotonic() - self._began) // _PHASE_SECONDS % 2
        if generator.random() > (0.95 if is_prompts else 0.2):
            return generator.choice(self._answers)
        body, outputs = generator.choice(self._prompts)
        if generator.random() < 0.5:  # no cache has it, so it loads prefill and fills the folder
            body = body | {"cache_salt": f"{generator.getrandbits(64):x}"}
        return body, outputs


class Watch:
    """Samples memory, and keeps each worker's counters past its death."""

    def __init__(self, chaos: Chaos) -> None:
        self._chaos = chaos
        survivor = chaos.workers[-1]
        processes = {"The balancer": chaos.balancer, "The worker that is never killed": survivor}
        self._processes = {name: psutil.Process(each.process.pid) for name, each in processes.items()}
        self.usage: dict[str, list[Usage]] = {name: [] for name in processes}
        self._counters: dict[str, Counter[str]] = {}  # by boot id

    def sample(self) -> None:
        for name, process in self._processes.items():
            self.usage[name].append(Usage(process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))
        for worker in self._chaos.balancer.workers():
            (tier,) = worker["cache_tiers"]
            self._counters[worker["boot_id"]] = Counter(
                read=tier["read_tokens"],
                damaged=tier["damaged_entries"],
                accepted=worker["decode_tokens"] - worker["decode_steps"],
            )

    def uses(self) -> dict[str, float]:
        totals = sum(self._counters.values(), Counter())
        uses = {
            "tokens read from the folder": totals["read"],
            "draft tokens accepted": totals["accepted"],
            "automatic moves": self._chaos.balancer.metric("role_moves_total"),
            "fail-overs": self._chaos.balancer.metric("failovers_total"),
        }
        if self._chaos.counts["damage"] >= 5:  # the folder may be removed before a few are read
            uses["damaged entries found"] = totals["damaged"]
        return uses


def run(case: str, num_faults: int, seed: int, folder: Path) -> None:
    written = hybrids.write(case, folder, context_length=512)
    traffic = Traffic(written.target, written.flags)
    flags = f"{written.flags} {fixed_tree(written.draft)} {written.draft_flags}"
    flags += f" --max-running-requests 4 --hicache-size {_FOLDER_BYTES / 1e9}"
    cache = folder / "cache"
    with tempfile.NamedTemporaryFile("w", prefix="pdspec-chaos-", suffix=".log", delete=False) as logs:
        print(f"If this fails, the processes' logs are in {logs.name}", flush=True)
        chaos = Chaos(written.target, flags, seed, (2, 3), cache, auto_balance=True, has_survivor=True)
        try:
            watch, seconds = _disturb(chaos, traffic, _faults(num_faults, seed))
            uses = watch.uses()
        finally:
            with contextlib.redirect_stdout(logs):
                chaos.__exit__(None, None, None)

    print(f"Every response was the undisturbed one, and nothing is held, after {seconds:.0f} s: {dict(chaos.counts)}")
    print(", ".join(f"{value:.0f} {name}" for name, value in uses.items()))
    print("Noticed within:", *(f"{fault} {max(times):.2f} s;" for fault, times in chaos.noticed.items() if times))
    misses = [f"there were no {name}" for name, value in uses.items() if not value]
    for name, samples in watch.usage.items():
        misses += _growth(name, samples)
    if (size := sum(path.stat().st_size for path in cache.glob("*/*"))) > _FOLDER_BYTES:
        misses.append(f"the folder holds {size} bytes, over its bound")
    if misses:
        raise SystemExit("Missed: " + "; ".join(misses))
    Path(logs.name).unlink()


def _faults(count: int, seed: int) -> list[str]:
    """Each kind comes once first."""
    drawn = random.Random(seed).choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=count)
    return [*_WEIGHTS, *drawn][:count]


def _disturb(chaos: Chaos, traffic: Traffic, faults: list[str]) -> tuple[Watch, float]:
    watch = Watch(chaos)
    with chaos.under_load(traffic.draw, _CLIENTS):
        began = time.monotonic()
        for done, fault in enumerate(faults, 1):
            chaos.inflict(fault)
            watch.sample()
            if done % 10 == 0:
                print(
                    f"{done} faults and {chaos.counts['requests']} requests in {time.monotonic() - began:.0f} s",
                    flush=True,
                )
        deadline = time.monotonic() + _EXTRA_SECONDS
        while (now := time.monotonic()) < began + _LEAST_SECONDS or (now < deadline and not all(watch.uses().values())):
            time.sleep(3)
            chaos.check_clients()
            watch.sample()
    return watch, time.monotonic() - began


def _growth(name: str, samples: list[Usage]) -> list[str]:
    """From the run's second quarter to its last. In the first, pools and allocators fill."""
    quarter = max(len(samples) // 4, 1)
    early, late = (
        Usage(*map(statistics.median, zip(*part, strict=True)))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    changes = list(zip(Usage._fields, early, late, (_MEMORY_GROWTH, _HANDLE_GROWTH, _HANDLE_GROWTH), strict=True))
    print(f"{name} went from", ", ".join(f"{before:.0f} to {after:.0f} {what}" for what, before, after, _ in changes))
    return [
        f"{name.lower()} grew by over {limit:.0%} in {what}"
        for what, before, after, limit in changes
        if after > (1 + limit) * before
    ]
