"""What a heavy request does to its neighbours, over HTTP, on a simulated GPU (simulator.py)."""

import argparse
import asyncio
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import servers
from benchmarks.simulator import CHUNK_SIZE, TOKENIZER, unpredictable, write_model

_POOL = 200_000
_AMBIGUOUS = 'root ::= s "."\ns ::= s s | [a-z ]'
_SEEDS = itertools.count()


class Client:
    def __init__(self, session: aiohttp.ClientSession, name: str) -> None:
        self._session = session
        self._name = name

    async def post(self, path: str, body: bytes, allowed: tuple[int, ...] = (200,)) -> float:
        """The seconds until the response's end."""
        began = time.perf_counter()
        async with self._session.post(path, data=body, headers=self._headers()) as response:
            text = await response.read()
            if response.status not in allowed:
                raise SystemExit(f"{path} returned {response.status}: {text[:300]!r}")
        return time.perf_counter() - began

    async def stream(self, times: list[float], prompt: int = 20) -> None:
        """Notes when each event comes, until it is cancelled."""
        ids = unpredictable(next(_SEEDS), prompt)
        body = {"prompt": ids, "max_tokens": 20_000, "ignore_eos": True, "stream": True}
        headers = self._headers()
        async with self._session.post("/v1/completions", json=body, headers=headers) as response:
            async for _ in response.content.iter_any():
                times.append(time.perf_counter())

    def _headers(self) -> dict[str, str]:
        return {"Content-Type": "application/json", "X-Forwarded-For": self._name}


def generate(prompt: list[int] | int, tokens: int = 1, **options: Any) -> bytes:
    ids = unpredictable(next(_SEEDS), prompt) if isinstance(prompt, int) else prompt
    sampling = {"max_new_tokens": tokens, "sampling_seed": next(_SEEDS)} | options
    return json.dumps({"input_ids": ids, "sampling_params": sampling}).encode()


Heavy = Callable[[], Awaitable[Any]]


async def heavy_requests(client: Client) -> dict[str, Heavy]:
    """Bodies are made here, so that making them does not hold up the stream's reader."""

    def send(*bodies: bytes, path: str = "/generate", allowed: tuple[int, ...] = (200,)) -> Heavy:
        return lambda: asyncio.gather(*(client.post(path, body, allowed) for body in bodies))

    cached = unpredictable(next(_SEEDS), 8192)
    choices = generate(cached, 32, n=128, temperature=1)
    blocker = generate(100_000, 400, ignore_eos=True)
    blocked = generate(128_000)
    prompts = [unpredictable(next(_SEEDS), 30) for _ in range(1000)]
    batch = json.dumps({"prompt": prompts, "max_tokens": 16}).encode()
    stops = [f"{'a ' * 100}{index}" for index in range(64)]
    slow_regex = generate(20, 60, regex=r"(\w+\s?){1,200}\.")
    ambiguous = generate(20, 50, ebnf=_AMBIGUOUS, min_new_tokens=50)

    async def on_a_cached_prompt() -> None:
        await client.post("/generate", generate(cached))
        await client.post("/generate", choices)

    async def behind_another() -> None:
        first = asyncio.create_task(client.post("/generate", blocker))
        await asyncio.sleep(0.5)
        await client.post("/generate", blocked)
        await first

    return {
        "A 32k prompt": send(generate(32768)),
        "A 100k prompt": send(generate(100_000)),
        "`n` 128 on a cached 8k prompt": on_a_cached_prompt,
        "A 128k request that must wait for pages": behind_another,
        "Two batches of 1,000 prompts": send(batch, batch, path="/v1/completions", allowed=(200, 429)),
        "`(\\w+\\s?){1,200}\\.`": send(slow_regex, allowed=(200, 500)),
        "An ambiguous EBNF": send(ambiguous, allowed=(200, 500)),
        "64 long stop strings": send(generate(20, 200, stop=stops, ignore_eos=True)),
    }


async def longest_gap(client: Client, heavy: Heavy) -> float:
    times: list[float] = []
    stream = asyncio.create_task(client.stream(times))
    await asyncio.sleep(0.3)
    first = len(times) - 1
    await heavy()
    await asyncio.sleep(0.3)  # the trie may still be learning
    if first < 0 or stream.done():
        raise SystemExit("the stream did not run throughout")
    stream.cancel()
    edges = [*times[first:], time.perf_counter()]
    return max(later - earlier for earlier, later in itertools.pairwise(edges))


async def short_behind_long(client: Client) -> tuple[float, float, float]:
    """Times to first token: the long prompt alone, it beside the short one, and the short one."""
    alone = await client.post("/generate", generate(32768))
    await asyncio.sleep(0.5)
    short = generate(20)
    long = asyncio.create_task(client.post("/generate", generate(32768)))
    await asyncio.sleep(0.05)  # so that it has begun
    short_seconds = await client.post("/generate", short)
    return alone, await long, short_seconds


async def measure(url: str, rounds: int) -> None:
    async with aiohttp.ClientSession(url) as session:
        reader = Client(session, "10.0.0.1")
        other = Client(session, "10.0.0.2")
        await other.post("/generate", generate(20, 8, regex="[a-z]+"))
        runs = [await short_behind_long(other) for _ in range(rounds)]
        alone, _, short = (statistics.median(column) for column in zip(*runs, strict=True))
        share = statistics.median(run[2] / run[0] for run in runs)
        later = statistics.median(run[1] / run[0] - 1 for run in runs)
        print(f"A 32k prompt alone: {alone:.3f} s.")
        print(f"A short one behind it: {short:.3f} s, or {share:.3f} of that.")
        print(f"The long one is then {later:.1%} later.")
        chunk = alone * CHUNK_SIZE / 32768
        print(f"A step with a full chunk takes {1000 * chunk:.0f} ms.\n")

        gaps: dict[str, list[float]] = {}
        for _ in range(rounds):
            for name, heavy in (await heavy_requests(other)).items():
                gaps.setdefault(name, []).append(await longest_gap(reader, heavy))
        print("| Beside a stream | Its longest gap, ms | In such steps |\n| --- | --- | --- |")
        for name, own in gaps.items():
            gap = statistics.median(own)
            print(f"| {name} | {1000 * gap:.0f} | {gap / chunk:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, _ = write_model(Path(folder))
        flags = f"--model {target} --tokenizer-path {TOKENIZER} --load-format dummy"
        flags += " --max-running-requests 256"
        flags += f" --chunked-prefill-size {CHUNK_SIZE} --max-total-tokens {_POOL}"
        command = [sys.executable, "-m", "benchmarks.simulator", *flags.split()]
        with servers.start(command) as server:
            asyncio.run(measure(server.url, args.rounds))


if __name__ == "__main__":
    main()
