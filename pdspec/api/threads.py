"""Runs blocking work on a request's text, on threads chosen by its size, so that short work never waits for long."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# In characters or bytes. Tokenising takes about 0.5 s and up to 400 MB for each million.
_LONG = 32 << 10
HUGE = 1 << 20

# Half of the cores are left to the event loop and to short work.
_LONG_THREADS = ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 4), "long")
_HUGE_THREAD = ThreadPoolExecutor(1, "huge")

Result = TypeVar("Result")


async def run_by_size(size: int, work: Callable[..., Result], *args: object) -> Result:
    threads = None
    if size > HUGE:
        threads = _HUGE_THREAD
    elif size > _LONG:
        threads = _LONG_THREADS
    return await asyncio.get_running_loop().run_in_executor(threads, work, *args)
