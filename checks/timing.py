"""Wall times of device operations, and of an engine's decode steps."""

import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn import functional

from pdspec.core import messages as m
from pdspec.core.request import Request
from pdspec.engine.engine import Engine

_WARM_UP = 3
_ids = itertools.count()


def seconds(function: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median, launch included."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the better of a sum and a matrix-vector product, too large for any cache."""
    rows = 1 << 17 if device.type == "cuda" else 1 << 6
    data = torch.ones(rows, 1 << 14, dtype=torch.bfloat16, device=device)
    summing = seconds(data.view(torch.float32).sum, device, 15)
    multiplying = seconds(lambda: functional.linear(data[:1], data), device, 15)
    return data.nbytes / min(summing, multiplying)


class DecodingBatch:
    """Requests that all decode together, in the engine's own loop."""

    def __init__(self, engine: Engine, ids: list[str]) -> None:
        self._engine = engine
        self._ids = ids
        self._event_times: defaultdict[str, list[float]] = defaultdict(list)
        engine.on_events = self._note

    def step_seconds(self, steps: int) -> float:
        """The median time between two steps of a request, once all have begun."""
        self._run(_WARM_UP)
        self._run(steps + 1)
        gaps = []
        for times in self._event_times.values():
            gaps += [later - earlier for earlier, later in itertools.pairwise(times)]
        return statistics.median(gaps)

    def _run(self, steps: int) -> None:
        self._event_times.clear()
        while any(len(self._event_times[id]) < steps for id in self._ids):
            self._engine.turn()

    def _note(self, events: list[m.Event]) -> None:
        now = time.perf_counter()
        for event in events:
            if not isinstance(event, m.Tokens) or event.finished:
                raise RuntimeError(f"a request left the batch that was being timed: {event}")
            self._event_times[event.id].append(now)


@contextlib.contextmanager
def decoding(engine: Engine, requests: Sequence[Request]) -> Iterator[DecodingBatch]:
    ids = [f"timed-{next(_ids)}" for _ in requests]
    batch = DecodingBatch(engine, ids)
    for id, request in zip(ids, requests, strict=True):
        engine.submit(m.Generate(id, request))
    yield batch
    for id in ids:
        engine.submit(m.Abort(id))
    while engine.turn():
        pass
