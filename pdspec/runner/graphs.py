"""The step as a graph for each bucket of sizes. All graphs share one input buffer and one memory pool."""

import bisect
import contextlib
import gc
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from pdspec.core.config import EngineConfig, SpeculationConfig
from pdspec.core.step import Ints, Phase
from pdspec.core.worker import COLOCATED
from pdspec.device.copies import upload
from pdspec.device.request_states import RequestStates
from pdspec.runner.step import Forwarded, ScheduledBatch, Shape, Step

Replay = Callable[[], Any]
Recorder = Callable[[Replay], Replay]

# Beyond this many prompt tokens a step takes longer to run than to launch, so a graph gains nothing.
_PROMPT_TOKENS = (32, 64, 128, 256, 384, 512)
_PROMPT_REQUESTS = (1, 8, 32, 128)
_RESUME_REQUESTS = (1, 4, 16)
# In steps of this many tokens, padding takes time and draft tokens can still pay, so buckets are closer together.
_CLOSE_TOKENS = range(129, 1025)
_CLOSE_TOKENS_EACH = (2, 3, 6)


def draft_depths(steps: int) -> set[int]:
    """The depths that the budget may choose on a GPU. Each multiplies the graphs, so there are at most three."""
    return {1, round(math.sqrt(steps)), steps}


def buckets(config: EngineConfig, draft_slots_ahead: int) -> list[Shape]:
    """The shapes to capture, for either role, since that can change.

    Each bucket has a graph that drafts to full depth, and one that drafts nothing. Only decode steps
    without options have other depths too.
    """
    speculation = config.speculation
    draft = speculation.draft
    widest = speculation.max_nodes
    full = draft.tree.steps if draft else 0

    def shape(phase: Phase, requests: int, num_tokens: int, width: int, depth: int, options: bool) -> Shape:
        num_extend_tokens = 0
        # A draft model that reads only tokens rests in a decode step that grows no tree.
        extends = depth or not draft_slots_ahead or phase is Phase.PROMPT
        if draft and extends:
            verified = num_tokens
            if phase is Phase.DECODE and not speculation.ngram:  # it reads only the accepted paths
                verified = min(num_tokens, requests * (1 + full))
            num_extend_tokens = verified + draft_slots_ahead * requests
        drafting = requests if depth else 0
        nodes = min(num_tokens, requests * width)
        return Shape(phase, requests, num_tokens, nodes, width, num_extend_tokens, drafting, depth, options)

    sizes = {min(size, config.scheduler.max_running) for size in config.device.graph_sizes}
    if not sizes:
        return []
    shapes = set()
    prompt_sizes = {min(size, max(sizes)) for size in (*_PROMPT_REQUESTS, max(sizes))}
    for size, num_prompt_tokens in product(prompt_sizes, _PROMPT_TOKENS):
        num_tokens = num_prompt_tokens + size - 1  # every other request, or its padding, has a token too
        width = widest if size > 1 else 1
        shapes |= {shape(Phase.PROMPT, size, num_tokens, width, depth, options=True) for depth in (0, full)}
        if config.role != COLOCATED or not draft:
            shapes.add(shape(Phase.PROMPT, size, num_tokens, 1, 0, options=True))
    for (size, each), options in product(_decode_sizes(sizes, speculation), (False, True)):
        depths = {0, full}
        if draft and speculation.adaptive and not options:
            depths |= draft_depths(full)
        for depth in depths:
            shapes.add(shape(Phase.DECODE, size, size * each, widest if each > 1 else 1, depth, options))
    if draft and config.role != COLOCATED:
        shapes |= {shape(Phase.RESUME, size, size, 1, full, options=False) for size in _RESUME_REQUESTS}
    return sorted(shapes)


def _decode_sizes(sizes: set[int], speculation: SpeculationConfig) -> set[tuple[int, int]]:
    """Requests, and tokens for each.

    Draft tokens are shared out unevenly, so a bucket bounds their total and leaves any one tree its full width.
    """
    widest = speculation.max_nodes
    if not speculation.adaptive:
        return set(product(sizes, (1, widest)))
    found = set(product(sizes, (1, -(-widest // 4), -(-widest // 2), widest)))
    if speculation.draft:  # its tokens are about as good in every request, so a whole batch wants the same number
        for size, each in product(sizes, _CLOSE_TOKENS_EACH):
            if each < widest - 1 and size * each in _CLOSE_TOKENS:
                found.add((size, each))
    return found


class Halves(NamedTuple):
    """Runs a step. `second` gives its results, which hold only until the next replay of any graph."""

    first: Replay
    second: Replay


class Graphs:
    """A step without options is one graph. One with options is two, so that a grammar's masks can come between."""

    def __init__(self, step: Step, states: RequestStates) -> None:
        self.replays = 0
        self.shapes: list[Shape] = []
        self._step = step
        self._device = states.device
        self._padding = padding(states)
        self._graphs: dict[Shape, Halves] = {}
        self._by_phase: dict[Phase, list[Shape]] = {}

    @torch.inference_mode()
    def capture(self, shapes: Iterable[Shape], record: Recorder) -> None:
        """Each is run on nothing but padding, which touches only the padding page."""
        self.shapes = sorted(shapes, key=_cost)
        self._by_phase = {phase: [shape for shape in self.shapes if shape.phase is phase] for phase in Phase}
        most = max((shape.requests for shape in self.shapes), default=0)
        self._inputs = torch.zeros(len(ScheduledBatch._fields), most, dtype=torch.int64, device=self._device)
        self._filled = b""
        for shape in reversed(self.shapes):  # so that the smaller ones fit in the memory of the larger
            self.fill(shape, self._padding)
            self._graphs[shape] = self._capture(shape, record)

    def covering(self, shape: Shape) -> Shape | None:
        """The smallest captured shape of the same depth, with room for this one and for its own padding requests."""
        candidates = self._by_phase.get(shape.phase, [])
        first = bisect.bisect_left(candidates, shape.num_tokens, key=lambda each: each.num_tokens)
        for bucket in candidates[first:]:
            spare = bucket.requests - shape.requests
            if (
                spare >= 0
                and bucket.options >= shape.options
                and bucket.num_tokens >= shape.num_tokens + spare
                and bucket.nodes >= shape.nodes + spare
                and bucket.width >= shape.width
                and (bucket.num_extend_tokens >= shape.num_extend_tokens + spare or not shape.num_extend_tokens)
                and bucket.depth == shape.depth
            ):
                return bucket
        return None

    def prepare(self, bucket: Shape, entries: Ints) -> Halves:
        self.replays += 1
        self.fill(bucket, entries)
        return self._graphs[bucket]

    def fill(self, bucket: Shape, entries: Ints) -> None:
        """`entries` is [the fields of ScheduledBatch, requests]."""
        padded = np.empty((len(ScheduledBatch._fields), bucket.requests), np.int64)
        padded[:, : entries.shape[1]] = entries
        padded[:, entries.shape[1] :] = self._padding
        contents = padded.tobytes()
        if contents != self._filled:  # while the same requests decode, the inputs do not change
            self._inputs[:, : bucket.requests] = upload(padded, self._device)
            self._filled = contents

    def _capture(self, shape: Shape, record: Recorder) -> Halves:
        batch = ScheduledBatch(*self._inputs[:, : shape.requests])
        if not shape.options:
            return Halves(lambda: None, record(lambda: self._step(batch, shape)))
        between: list[Forwarded] = []

        def forward() -> None:
            between[:] = [self._step.forward(batch, shape)]

        first = record(forward)
        first()  # capturing computes nothing, and the second half is tried out on what the first leaves
        second = record(lambda: self._step.finish(between[0], batch, shape))
        between.clear()  # no graph runs between the halves, so all the others may use that memory too
        return Halves(first, second)


def padding(states: RequestStates) -> Ints:
    """[the fields of ScheduledBatch, 1]: a request of one padding token."""
    return np.array([[states.padding_index], [1], [0], [0], [0], [0]])


def _cost(shape: Shape) -> tuple[int, ...]:
    return shape.num_tokens, shape.requests, shape.depth, shape.nodes, shape.options


class CudaRecorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Replay) -> Replay:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # compiles kernels and sizes cuBLAS's workspace, neither of which can happen in a capture
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls of its own, which would end a capture in the default mode.
        with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = function()

        def replay() -> Any:
            graph.replay()
            return results

        return replay


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold a graph or an event, and destroying one is a CUDA call that would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
