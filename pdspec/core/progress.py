"""Says what a slow launch is doing. It writes log lines and no bar, as workers share a terminal or write JSON."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

_FIRST_SECONDS = 2.0  # a quicker stage says nothing
_SHORTEST_PAUSE = 5.0
_LONGEST_PAUSE = 30.0

_under_way: list[object] = []  # the stages, of which the innermost is last


@contextlib.contextmanager
def stage(name: str, amount: Callable[[], str] | None = None) -> Iterator[None]:
    """Logs `name` and the `amount` done for as long as the block runs, except during a stage inside it.

    The lines come from a thread, so they go on while the block is stuck in one call. It also serves as a decorator.
    """
    began = time.monotonic()
    ended = threading.Event()

    def report() -> None:
        pause = _FIRST_SECONDS
        while not ended.wait(pause):
            seconds = time.monotonic() - began
            if _under_way[-1] is ended:
                log.info("%s: %s%.0f s so far", name, f"{amount()}, " if amount else "", seconds)
            pause = min(max(seconds / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    thread = threading.Thread(target=report, name="progress", daemon=True)
    _under_way.append(ended)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        _under_way.remove(ended)


def share_of_bytes(done: float, total: float) -> str:
    if total < 1e9:
        return f"{done / 1e6:.0f} of {total / 1e6:.0f} MB"
    return f"{done / 1e9:.1f} of {total / 1e9:.1f} GB"
