"""Sends streamed chats, at a fixed concurrency or a Poisson rate, and notes when each chunk of text came."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from pdspec.bench.client import CHECK_SECONDS, base_url, check_key, describe_refusal, unreachable
from pdspec.bench.prompts import Prompt
from pdspec.core.errors import PdspecError


@dataclass(slots=True)
class Result:
    prompt: Prompt
    sent: float
    chunk_times: list[float] = field(default_factory=list)
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0
    steps: int | None = None  # after the first token; only pdspec says
    error: str | None = None
    status: int = 0  # of the HTTP response, if one came


class Endpoint:
    def __init__(self, http: aiohttp.ClientSession, url: str, options: dict[str, Any]) -> None:
        self._http = http
        self._url = base_url(url)
        self._options = dict(options)

    async def check(self) -> None:
        """Raises unless the server is there and takes the key. Learns the model's name, if none was given."""
        timeout = aiohttp.ClientTimeout(CHECK_SECONDS)
        try:
            async with self._http.get(f"{self._url}/v1/models", timeout=timeout) as response:
                body = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise unreachable(self._url, error) from error
        self._check_key(response.status)
        if self._options.get("model"):
            return
        try:
            self._options["model"] = json.loads(body)["data"][0]["id"]
        except (LookupError, TypeError, ValueError) as error:
            raise PdspecError(f"{self._url} lists no model: {describe_refusal(response.status, body)}") from error

    def _check_key(self, status: int) -> None:
        check_key(self._url, status, has_key="Authorization" in self._http.headers)

    async def prepare(self) -> None:
        """Sends one request that is not counted."""
        if not self._options.get("model"):
            await self.check()
        first = await self.send(Prompt("Say hello.", max_tokens=8))
        self._check_key(first.status)  # some servers list their models to anyone
        if first.error:
            raise PdspecError(f"{self._url} failed a first request: {first.error}")

    async def send(self, prompt: Prompt) -> Result:
        body = self._options | {"messages": [{"role": "user", "content": prompt.text}]}
        if prompt.max_tokens:
            body["max_tokens"] = prompt.max_tokens
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        result = Result(prompt, time.perf_counter())
        finished = False
        try:
            async with self._http.post(f"{self._url}/v1/chat/completions", json=body) as response:
                result.status = response.status
                if response.status != 200:
                    raise ValueError(describe_refusal(response.status, await response.text(errors="replace")))
                async for line in response.content:
                    data = line.removeprefix(b"data:").strip()
                    if data.startswith(b"{"):
                        finished |= _add_chunk(json.loads(data), result)
            if not finished:
                result.error = "the stream ended with no finish_reason"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            result.error = str(error) or type(error).__name__
        return result

    async def at_concurrency(
        self, prompts: Sequence[Prompt], concurrency: int, tick: Callable[[], object]
    ) -> list[Result]:
        limit = asyncio.Semaphore(concurrency)

        async def send_in_turn(prompt: Prompt) -> Result:
            async with limit:
                result = await self.send(prompt)
            tick()
            return result

        return await asyncio.gather(*map(send_in_turn, prompts))

    async def at_rate(
        self, prompts: Sequence[Prompt], rate: float, seed: int, tick: Callable[[], object]
    ) -> list[Result]:
        generator = random.Random(seed)
        due = time.perf_counter()
        tasks = []
        for prompt in prompts:
            await asyncio.sleep(due - time.perf_counter())
            task = asyncio.create_task(self.send(prompt))
            task.add_done_callback(lambda _: tick())
            tasks.append(task)
            due += generator.expovariate(rate)
        return await asyncio.gather(*tasks)


def _add_chunk(chunk: dict[str, Any], result: Result) -> bool:
    """Returns whether the chunk finishes the response."""
    if "error" in chunk:
        raise ValueError(str(chunk["error"]))
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    if delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
        result.chunk_times.append(time.perf_counter())
        result.text += delta.get("content") or ""
        result.tokens += 1  # unless the server gives its own count
    if usage := chunk.get("usage"):
        result.prompt_tokens = usage["prompt_tokens"]
        result.tokens = usage["completion_tokens"]
        details = usage.get("prompt_tokens_details") or {}
        result.cached_tokens = details.get("cached_tokens", 0)
    if "pdspec" in chunk:
        result.steps = chunk["pdspec"][0]["spec_verify_ct"]
    return bool(choice.get("finish_reason"))
