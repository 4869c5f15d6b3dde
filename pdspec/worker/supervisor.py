"""Runs an engine on its own thread, and ends the process if that thread dies or hangs."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import threading
import time
from collections.abc import AsyncIterator
from typing import NoReturn

from pdspec.engine.engine import Engine

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def running(engine: Engine, watchdog_seconds: float) -> AsyncIterator[None]:
    thread = threading.Thread(target=_run, args=[engine], name="engine", daemon=True)
    thread.start()
    watchdog = asyncio.create_task(_watch(engine, watchdog_seconds))
    try:
        yield
    finally:
        engine.stop()
        await asyncio.to_thread(thread.join)
        watchdog.cancel()
        engine.close()


def _run(engine: Engine) -> None:
    try:
        engine.run()
    except Exception:
        log.exception("The engine failed in %s", engine.describe())
        _die()


async def _watch(engine: Engine, seconds: float) -> None:
    while (busy := _busy_seconds(engine)) < seconds:
        await asyncio.sleep(seconds - busy)
    log.error("One step has taken over --watchdog-timeout (%g s): %s", seconds, engine.describe())
    faulthandler.dump_traceback()
    _die()


def _busy_seconds(engine: Engine) -> float:
    since = engine.busy_since  # read once, as the engine's thread writes it
    return time.monotonic() - since if since else 0.0


def _die() -> NoReturn:
    # The engine's state cannot be trusted, and a closed socket is the clearest news that a balancer can get.
    logging.shutdown()
    os._exit(1)
