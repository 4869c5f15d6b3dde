"""Threads for calls that may never return. A ThreadPoolExecutor would wait for them at exit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_thread(function: Callable[[], _Result]) -> Future[_Result]:
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cache-tier", daemon=True).start()
    return future


def spread(function: Callable[[_Item], _Result], items: Sequence[_Item], threads: int) -> list[_Result]:
    """The results in order. If one raises, so does this, but only once no thread is at work."""
    size = -(-len(items) // threads)
    if size == len(items):
        return list(map(function, items))

    def start(first: int) -> Future[list[_Result]]:
        return in_thread(lambda: list(map(function, items[first : first + size])))

    futures = [start(first) for first in range(0, len(items), size)]
    for future in futures:
        future.exception()
    return [result for future in futures for result in future.result()]
