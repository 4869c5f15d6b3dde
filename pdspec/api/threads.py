"""Runs blocking work on a request's text, on threads chosen by its size, so that short work never waits for long."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

# In characters or bytes. Tokenising takes about 0.5 s and up to 400 MB for each million.
_LONG = 32 << 10
HUGE = 1 << 20

# Half of the cores are left to the event loop and to short work.
_LONG_THREADS = ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 4), "long")
_HUGE_THREAD = ThreadPoolExecutor(1, "huge")
_huge_work: set[Future[Any]] = set()  # running or queued
# Huge work keeps the GIL for tens of milliseconds at a time, so short requests have it for this long between bodies.
_REST_SECONDS = 0.02

# Of the request that the current task serves.
body_size = ContextVar("body_size", default=0)

Result = TypeVar("Result")


async def run_for_body(work: Callable[..., Result], *args: object) -> Result:
    """For work on all of the request's body, such as rendering its conversation."""
    return await run_by_size(body_size.get(), work, *args)


async def run_by_size(size: int, work: Callable[..., Result], *args: object) -> Result:
    if size <= HUGE:
        threads = _LONG_THREADS if size > _LONG else None
        return await asyncio.get_running_loop().run_in_executor(threads, work, *args)
    future = _HUGE_THREAD.submit(work, *args)
    _huge_work.add(future)
    future.add_done_callback(_huge_work.discard)
    return await asyncio.wrap_future(future)


async def huge_thread_free() -> None:
    """Returns when it has no work left from the bodies before, each of which can hold 200 MB until it is tokenised."""
    while True:
        await asyncio.sleep(_REST_SECONDS)
        if not _huge_work:
            return
