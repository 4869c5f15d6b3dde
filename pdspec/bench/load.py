"""Sends streamed chats, at a fixed concurrency or as Poisson arrivals, and notes when each piece of text came."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from pdspec.bench.prompts import Prompt
from pdspec.core.errors import PdspecError


@dataclass(slots=True)
class Result:
    prompt: Prompt
    sent: float
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    steps: int | None = None  # after the first token; only pdspec says
    error: str | None = None


class Endpoint:
    def __init__(self, http: aiohttp.ClientSession, url: str, options: dict[str, Any]) -> None:
        self._http, self._url, self._options = http, url.rstrip("/").removesuffix("/v1"), dict(options)

    async def prepare(self) -> None:
        """Learns the model's name, and sends one request that is not counted."""
        try:
            if not self._options.get("model"):
                async with self._http.get(f"{self._url}/v1/models", raise_for_status=True) as response:
                    self._options["model"] = (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, LookupError, TypeError, ValueError) as error:
            raise PdspecError(f"{self._url} lists no model: {error}") from error
        if error_text := (await self.ask(Prompt("Say hello.", max_tokens=8))).error:
            raise PdspecError(f"{self._url} failed a first request: {error_text}")

    async def ask(self, prompt: Prompt) -> Result:
        body = self._options | {"messages": [{"role": "user", "content": prompt.text}]}
        if prompt.max_tokens:
            body["max_tokens"] = prompt.max_tokens
        result, finished = Result(prompt, time.perf_counter()), False
        try:
            streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
            async with self._http.post(f"{self._url}/v1/chat/completions", json=streamed) as response:
                if response.status != 200:
                    raise ValueError(f"{response.status}: {(await response.text())[:200]}")
                async for line in response.content:
                    if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                        finished |= _take(json.loads(data), result)
            result.error = None if finished else "the stream ended with no finish_reason"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            result.error = str(error) or type(error).__name__
        return result

    async def at_concurrency(
        self, prompts: Sequence[Prompt], concurrency: int, tick: Callable[[], object]
    ) -> list[Result]:
        places = asyncio.Semaphore(concurrency)

        async def one(prompt: Prompt) -> Result:
            async with places:
                result = await self.ask(prompt)
            tick()
            return result

        return await asyncio.gather(*map(one, prompts))

    async def at_rate(
        self, prompts: Sequence[Prompt], rate: float, seed: int, tick: Callable[[], object]
    ) -> list[Result]:
        generator, due, tasks = random.Random(seed), time.perf_counter(), []
        for prompt in prompts:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(self.ask(prompt)))
            tasks[-1].add_done_callback(lambda task: tick())
            due += generator.expovariate(rate)
        return await asyncio.gather(*tasks)


def _take(chunk: dict[str, Any], result: Result) -> bool:
    """Whether the chunk finishes the answer."""
    if "error" in chunk:
        raise ValueError(str(chunk["error"]))
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    if delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
        result.arrivals.append(time.perf_counter())
        result.text += delta.get("content") or ""
        result.tokens += 1  # unless the server gives its own count
    if usage := chunk.get("usage"):
        result.prompt_tokens, result.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    if "pdspec" in chunk:
        result.steps = chunk["pdspec"][0]["spec_verify_ct"]
    return bool(choice.get("finish_reason"))
