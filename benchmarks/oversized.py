"""How soon a balancer with 1 GB refuses oversized bodies, and what /health and a short request see meanwhile.

It needs Linux, and exits with 1 if a target is missed.
"""

import argparse
import contextlib
import http.client
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from benchmarks import servers
from benchmarks.simulator import TOKENIZER, write_model

_MEMORY_BYTES = 10**9
_REFUSAL_SECONDS = 1.0
# What is allowed for the usual speed. Clients and workers share the cores, so merely sending a body adds some time.
_MEDIAN_SLACK_SECONDS = 0.05
_LONGEST_SECONDS = 0.25

_MIB = 1 << 20
_FULL = 16 * _MIB - 1024
_PROSE = "It was late in the day when the ferry came in, and few of us were left on the quay to meet it. "
_TEXTS = {"prose": _PROSE, "spaces": " ", "digits": "1234567890", "emoji": "😀🚀🌍"}
_PROBES = {
    "/health": None,
    "/generate": json.dumps({"text": "A short one", "sampling_params": {"max_new_tokens": 2}}).encode(),
}


class Case(NamedTuple):
    name: str
    path: str
    body: bytes
    at_once: int = 1
    is_flood: bool = False  # then some may get a 429, and the only target is that the balancer stays up


@dataclass
class Times:
    refusals: list[float] = field(default_factory=list)  # the slowest of each round
    probes: dict[str, list[float]] = field(default_factory=lambda: {path: [] for path in _PROBES})


def encode(body: Any) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def fill(unit: str, size: int = _FULL) -> str:
    return unit * (size // len(unit.encode()))


def repeated(name: str, item: str, size: int = _FULL) -> bytes:
    """A body with a list of copies of one JSON value."""
    return f'{{"{name}":[{fill(item + ",", size)}{item}]}}'.encode()


def text_bodies(text: str) -> dict[str, dict[str, Any]]:
    messages = [{"role": "user", "content": text}]
    return {
        "/generate": {"text": text},
        "/v1/completions": {"prompt": text},
        "/v1/chat/completions": {"messages": messages},
        "/v1/responses": {"input": text},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/v1/messages/count_tokens": {"messages": messages},
        "/tokenize": {"prompt": text},
    }


def cases() -> Iterator[Case]:
    yield Case("500,000 ids of -100", "/generate", encode({"input_ids": [-100] * 500_000}))
    yield Case("15 MiB of -100", "/generate", repeated("input_ids", "-100", 15 * _MIB))
    yield Case("15 MiB of -100", "/v1/completions", repeated("prompt", "-100", 15 * _MIB), 6)
    yield Case("16 MiB of valid ids", "/v1/completions", repeated("prompt", "1"))
    for name, unit in _TEXTS.items():
        body = encode({"text": fill(unit)})
        yield Case(f"16 MiB of {name}", "/generate", body)
        yield Case(f"16 MiB of {name}", "/generate", body, 6)
    for path, fields in text_bodies(fill(_PROSE)).items():
        if path != "/generate":
            yield Case("16 MiB of prose", path, encode(fields), 6)
    for path in ("/tokenize", "/v1/messages/count_tokens"):
        yield Case("16 MiB of spaces", path, encode(text_bodies(fill(" "))[path]))
    yield Case("1 MiB of prose", "/generate", encode({"text": fill(_PROSE, _MIB)}))
    yield Case("A batch of 8 x 2 MiB", "/generate", encode({"text": [fill(_PROSE, _FULL // 8)] * 8}))
    yield Case("16 MiB of `[]`", "/v1/completions", repeated("prompt", "[]"))
    yield Case("16 MiB of `{}`, unknown field", "/generate", repeated("unknown", "{}"))
    yield Case("16 MiB of messages", "/v1/chat/completions", repeated("messages", '{"role":"user","content":"a"}'))
    yield Case("64 MiB", "/generate", encode({"text": fill("a", 64 * _MIB)}))
    # One emoji makes Python keep four bytes for each character.
    widest = text_bodies("😀" + fill(_PROSE))["/v1/chat/completions"]
    yield Case("16 MiB of prose with an emoji", "/v1/chat/completions", encode(widest), 48, is_flood=True)


def call(url: str, path: str, body: bytes | None, allowed: tuple[int, ...]) -> float:
    """The seconds from connecting to the response's end."""
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        text = response.read()
    if response.status not in allowed:
        raise SystemExit(f"{path} returned {response.status}: {text[:300]!r}")
    return time.perf_counter() - began


def probe(url: str, times: Times) -> None:
    for path, body in _PROBES.items():
        times.probes[path].append(call(url, path, body, (200,)))
    time.sleep(0.005)


def measure(url: str, case: Case, rounds: int) -> Times:
    times = Times()
    allowed = (400, 429) if case.is_flood else (400,)
    with ThreadPoolExecutor(case.at_once) as pool:
        for _ in range(rounds):
            calls = [pool.submit(call, url, case.path, case.body, allowed) for _ in range(case.at_once)]
            probe(url, times)
            while not all(each.done() for each in calls):
                probe(url, times)
            times.refusals.append(max(each.result() for each in calls))
    return times


def misses(case: Case, times: Times, alone: Times) -> Iterator[str]:
    if case.is_flood:
        return
    if statistics.median(times.refusals) > _REFUSAL_SECONDS:
        yield f"not refused within {_REFUSAL_SECONDS:g} s"
    for path, seconds in times.probes.items():
        usual = statistics.median(alone.probes[path]) + _MEDIAN_SLACK_SECONDS
        if statistics.median(seconds) > usual or max(seconds) > _LONGEST_SECONDS:
            yield f"{path} was slow"


def describe_probes(times: Times) -> str:
    cells = [f"{1000 * statistics.median(own):.1f}, {1000 * max(own):.0f}" for own in times.probes.values()]
    return " | ".join(cells)


def peak_megabytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 // 10**6


def report(balancer: servers.Server, rounds: int) -> list[str]:
    """Prints the table, and gives what was missed."""
    probe(balancer.url, Times())  # loads the tokenizer
    alone = Times()
    for _ in range(100):
        probe(balancer.url, alone)
    print("Times of /health and of a short request are the median and the longest. Peak memory is that so far.\n")
    print("| Body | Route | At once | Refused in, s | /health, ms | Short request, ms | Peak, MB |")
    print("| --- " * 7 + "|")
    print(f"| None | | | | {describe_probes(alone)} | {peak_megabytes(balancer.process)} |")
    missed = []
    for case in cases():
        times = measure(balancer.url, case, 1 if case.is_flood else rounds)
        row = f"{case.name} | {case.path} | {case.at_once}"
        refusal = statistics.median(times.refusals)
        print(f"| {row} | {refusal:.2f} | {describe_probes(times)} | {peak_megabytes(balancer.process)} |", flush=True)
        missed += [f"{row}: {miss}" for miss in misses(case, times, alone)]
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model, _ = write_model(Path(folder))
        config = model / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
        flags = f"--model {model} --tokenizer-path {TOKENIZER} --load-format dummy --threads 1"
        flags += " --max-total-tokens 140000 --speculative-algorithm NONE --disaggregation-transfer-backend zmq"
        command = [*servers.PDSPEC, "lb"]
        for role in ("prefill", "decode"):
            serve = [*servers.PDSPEC, "serve", *flags.split(), "--disaggregation-mode", role]
            command += [f"--{role}", stack.enter_context(servers.start(serve)).url]
        balancer = stack.enter_context(servers.start(command))
        # This counts all writable private memory, touched or not, so it is stricter than a container's limit.
        balancer.process.rlimit(psutil.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        missed = report(balancer, args.rounds)
    if missed:
        sys.exit("\n".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
