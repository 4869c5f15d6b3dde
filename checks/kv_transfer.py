"""A prefill engine in a process of its own, and the balancer's part in KV transfers from it.

pdspec/core/messages.py gives the order of the messages.
"""

import contextlib
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

from checks.responses import Response
from pdspec.core import messages as m
from pdspec.core.request import Request
from pdspec.engine.engine import Engine

_IDLE_SECONDS = 0.001


@contextlib.contextmanager
def prefill_process(start: Callable[[], AbstractContextManager[Engine]]) -> Iterator[Connection]:
    """A pipe that takes commands, and gives the engine's endpoint and then its events.

    `start` is pickled.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=[start, theirs], daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def generate_split(
    prefill: Connection,
    decode: Engine,
    requests: Sequence[Request],
) -> list[Response]:
    """Starts all the requests at once. Call it once for a pipe."""
    responses = {str(index): Response(request) for index, request in enumerate(requests)}
    unfinished = set(responses)
    events: list[m.Event] = []
    decode.on_events = events.extend
    source = _receive(prefill)
    assert isinstance(source, m.Endpoint)
    for id, response in responses.items():
        decode.submit(m.Reserve(id, response.request))

    while unfinished:
        if not decode.turn():
            prefill.poll(_IDLE_SECONDS)
        while prefill.poll():
            event = _receive(prefill)
            assert not isinstance(event, m.Endpoint)
            events.append(event)
        while events:
            event = events.pop(0)
            response = responses[event.id]
            match event:
                case m.Reserved():
                    prefill.send(m.Prefill(event.id, response.request))
                case m.Leased():
                    first_token = response.tokens[0] if response.steps else -1
                    transfer = m.KvTransfer(source, event.first_page, event.pages, first_token)
                    decode.submit(m.Pull(event.id, transfer))
                case m.Pulled(error=""):
                    prefill.send(m.EndLease(event.id))
                case m.LeaseEnded():
                    decode.submit(m.Confirm(event.id, event.intact))
                case m.Tokens():
                    response.add(event)
                    if event.finished:
                        unfinished.remove(event.id)
                case _:
                    raise RuntimeError(f"a KV transfer failed: {event}")
    return list(responses.values())


def _receive(prefill: Connection) -> m.Event | m.Endpoint:
    try:
        message: m.Event | m.Endpoint = prefill.recv()
    except (EOFError, ConnectionError):
        raise RuntimeError("the prefill process died") from None
    return message


def _serve(start: Callable[[], AbstractContextManager[Engine]], pipe: Connection) -> None:
    sending = threading.Lock()  # the end of a lease is reported on the thread that submits it

    def send(events: list[m.Event]) -> None:
        with sending:
            for event in events:
                pipe.send(event)

    def listen(engine: Engine) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                engine.submit(pipe.recv())
        os._exit(0)

    try:
        with start() as engine:
            engine.on_events = send
            pipe.send(engine.info.endpoint)
            threading.Thread(target=listen, args=[engine], daemon=True).start()
            engine.run()
    except Exception:
        traceback.print_exc()
    os._exit(1)  # a transport's threads must not keep the pipe open
