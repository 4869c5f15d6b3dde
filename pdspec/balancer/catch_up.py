"""Keeps a prefill worker's cache close behind a conversation whose turns decode computes itself.

An agent's short turns never reach prefill. Its next long tool result does, and would wait for all of them.
"""

import asyncio
import contextlib
from collections.abc import Sequence

from pdspec.balancer.attempt import Attempt
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core import messages as m
from pdspec.core.errors import PdspecError
from pdspec.core.request import Request, Sampling

_MIN_CACHED_SHARE = 0.95


class CatchUp:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def offer(self, request: Request, keys: Sequence[int], partners: Sequence[WorkerClient]) -> None:
        """The prompt is computed in the background, and only by a worker that has nothing else to do."""
        prefill = max(partners, key=lambda client: client.prefixes.cached_tokens(keys))
        if prefill.load or prefill.prefixes.cached_share(keys) >= _MIN_CACHED_SHARE:
            return
        prefill.prefixes.add(keys)
        sampling = Sampling(max_new_tokens=1)
        prompt = Request(
            request.tokens, len(request.tokens), sampling, cache_salt=request.cache_salt, images=request.images
        )
        task = asyncio.create_task(_compute(prompt, keys, prefill))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _compute(prompt: Request, keys: Sequence[int], prefill: WorkerClient) -> None:
    with contextlib.suppress(PdspecError), Attempt("catch-up", prompt) as attempt:
        attempt.join(prefill, load=1)
        prefill.send(m.Prefill(attempt.id, prompt))
        await attempt.expect(m.Tokens)
        prefill.prefixes.add_computed(keys)
