"""Runs an engine on the calling thread, with no server around it."""

from collections.abc import Iterable, Iterator

from pdspec.core import messages as m
from pdspec.core.errors import GenerationError, RequestError
from pdspec.core.request import Request
from pdspec.engine.engine import Engine


def generate(engine: Engine, requests: Iterable[tuple[str, Request]], at_once: int = 64) -> Iterator[m.Tokens]:
    """Each step of each request. The requests are taken as they are needed."""
    events: list[m.Event] = []
    engine.on_events = events.extend
    waiting = iter(requests)
    live: dict[str, Request] = {}
    worked = True
    while True:
        while len(live) < at_once and (entry := next(waiting, None)):
            engine.submit(m.Generate(*entry))
            live.update([entry])
        if not live:
            return
        worked = engine.turn(wait=not worked)
        for event in events:
            if isinstance(event, m.Refused):
                raise RequestError(event.field, event.problem)
            if isinstance(event, m.Failed):
                raise GenerationError(event.problem)
            if isinstance(event, m.ImageWanted):
                engine.submit(event.answer(live[event.id]))
            if isinstance(event, m.Tokens):
                if event.finished:
                    del live[event.id]
                yield event
        events.clear()
