"""The whole step as one graph for each bucket of sizes. All graphs share one input buffer and one memory pool."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from pdspec.core.config import EngineConfig
from pdspec.core.plan import Phase
from pdspec.core.worker import COLOCATED
from pdspec.kernels.copies import upload
from pdspec.kernels.seats import Seats
from pdspec.runner.step import Batch, Shape, Step

Replay = Callable[[], Tensor]
Recorder = Callable[[Replay], Replay]

# Beyond this many rows a step takes longer to run than to launch, so a graph gains nothing.
_PROMPT_ROWS = (32, 64, 128, 256, 384, 512)
_PROMPT_REQUESTS = 8
_RESUME_REQUESTS = (1, 4, 16)


def buckets(config: EngineConfig, lead: int) -> list[Shape]:
    """The shapes to capture, for either role, since that can change. `lead` is the draft model's."""
    speculation, most = config.speculation, config.scheduler.max_running
    draft, widest = speculation.draft, speculation.max_nodes
    full = draft.tree.steps if draft else 0

    def shape(phase: Phase, requests: int, rows: int, width: int, depth: int) -> Shape:
        draft_rows = 0
        if draft and (depth or not lead or phase is Phase.PROMPT):  # a standalone draft rests while it does not guess
            shallow = phase is Phase.DECODE and not speculation.ngram  # only accepted paths are absorbed
            draft_rows = min(rows, requests * (1 + full) if shallow else rows) + lead * requests
        drafting, options = requests if depth else 0, phase is not Phase.RESUME
        return Shape(phase, requests, rows, min(rows, requests * width), width, draft_rows, drafting, depth, options)

    if not (sizes := {min(size, most) for size in config.device.graph_sizes}):
        return []
    shapes, few = set(), min(_PROMPT_REQUESTS, max(sizes))
    for rows in _PROMPT_ROWS:
        shapes.add(shape(Phase.PROMPT, few, rows, widest, full))
        if config.role != COLOCATED:
            shapes.add(shape(Phase.PROMPT, few, rows, 1, 0))
    # Rows are shared out unevenly, so a bucket bounds their total and leaves any one tree its full width.
    rows_each = {1, widest, -(-widest // 2), -(-widest // 4)} if speculation.adaptive else {1, widest}
    for size, each in product(sizes, rows_each):
        for depth in {full, 0} if each == 1 or speculation.ngram or speculation.adaptive else {full}:
            shapes.add(shape(Phase.DECODE, size, size * each, widest if each > 1 else 1, depth))
    if draft and config.role != COLOCATED:
        shapes |= {shape(Phase.RESUME, size, size, 1, full) for size in _RESUME_REQUESTS}
    return sorted(shapes)


class Graphs:
    def __init__(self, step: Step, seats: Seats) -> None:
        self.replays = 0
        self._step = step
        self._device = seats.device
        self._padding = (seats.sink, 1, 0, 0, 0, 0)
        self._graphs: dict[Shape, Replay] = {}
        self.shapes: list[Shape] = []

    @torch.inference_mode()
    def capture(self, shapes: Iterable[Shape], record: Recorder) -> None:
        """Each is run on nothing but padding, which touches only the sink."""
        self.shapes = sorted(shapes, key=lambda shape: (shape.rows, shape.requests, shape.depth))
        most = max((shape.requests for shape in self.shapes), default=0)
        self._inputs = torch.zeros(len(Batch._fields), most, dtype=torch.int64, device=self._device)
        for shape in reversed(self.shapes):  # so that the smaller ones fit in the memory of the larger
            self._fill(shape, [])
            self._graphs[shape] = record(partial(self._step, Batch(*self._inputs[:, : shape.requests]), shape))

    def covering(self, shape: Shape) -> Shape | None:
        """The smallest captured shape with room for this one and for its own padding requests."""
        for bucket in self.shapes:
            spare = bucket.requests - shape.requests
            if (
                bucket.phase is shape.phase
                and spare >= 0
                and bucket.rows >= shape.rows + spare
                and bucket.nodes >= shape.nodes + spare
                and bucket.width >= shape.width
                and bucket.draft_rows >= (shape.draft_rows + spare if shape.draft_rows else 0)
                and (bucket.depth == shape.depth or not shape.depth)
            ):
                return bucket
        return None

    def replay(self, bucket: Shape, entries: Sequence[tuple[int, ...]]) -> Tensor:
        """The result is valid only until the next replay of any graph."""
        self.replays += 1
        self._fill(bucket, entries)
        return self._graphs[bucket]()

    def _fill(self, bucket: Shape, entries: Sequence[tuple[int, ...]]) -> None:
        padded = [*entries, *[self._padding] * (bucket.requests - len(entries))]
        self._inputs[:, : bucket.requests] = upload(padded, self._device).T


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
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = function()

        def replay() -> Tensor:
            graph.replay()
            return results

        return replay
