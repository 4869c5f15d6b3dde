"""Seeds the cost model by timing real steps, and keeps the result on disk for the next start."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

from pdspec.core.config import EngineConfig
from pdspec.core.request import Sampling
from pdspec.core.step import PageGrant, Phase, Plan, Seating, Tree, Work
from pdspec.core.worker import COLOCATED
from pdspec.runner.load import Loaded
from pdspec.spec.cost import CostModel, Curve
from pdspec.spec.cost_shapes import BatchShape, Limits, rows_to_measure, shape_of

log = logging.getLogger(__name__)

FORMAT = 1
_LONG_STEP = 0.25  # seconds. By then time grows in proportion to rows, and measuring more only delays the start
_LONG_CONTEXT = 1024
_PAGES_USED = 128


def seed_costs(config: EngineConfig, loaded: Loaded) -> CostModel:
    graphs = sorted({(s.rows, s.requests) for s in loaded.runner.graphs.shapes if s.phase is Phase.DECODE})
    networks = loaded.target.config, loaded.draft and (loaded.draft.head or loaded.draft.config), loaded.dtype
    settings = config.role == COLOCATED, config.threads, config.device.tp_size, config.scheduler, graphs
    trees = config.speculation.max_nodes, config.speculation.draft and config.speculation.draft.tree
    key = hashlib.sha256(repr((networks, loaded.machine, settings, trees)).encode()).hexdigest()
    file = Path(config.cache_dir, f"costs-{key[:16]}.json") if config.cache_dir else None
    if not (costs := _read(file, key) if file else None):
        began, costs = time.monotonic(), _measure(config, loaded, [rows for rows, _ in graphs])
        log.info("Measured step costs in %.1f s", time.monotonic() - began)
        if file:
            _write(file, key, costs)
    return dataclasses.replace(costs, graphs=graphs)


def rough_costs(device: str) -> CostModel:
    """Bound by reading the weights up to some number of rows, and by arithmetic beyond; a draft a tenth the size."""
    ridge, seconds = (128, 0.01) if device == "cuda" else (4, 0.05)
    rows = [2**power for power in range(12)]
    verify = [seconds * (1 + (n / ridge) ** 3) ** (1 / 3) for n in rows]
    return CostModel(Curve(rows, verify), Curve(rows, [each / 10 for each in verify]))


def _measure(config: EngineConfig, loaded: Loaded, captured: list[int]) -> CostModel:
    scheduler, draft = config.scheduler, config.speculation.draft
    longest = min(loaded.context_length, (len(loaded.pool) - 1) * scheduler.page_size) - 1
    prompt_rows = min(scheduler.chunk_rows, longest) if config.role == COLOCATED else 0
    limits = Limits(scheduler.max_running, config.speculation.max_nodes, prompt_rows, longest)
    timer = _Timer(loaded, scheduler.page_size)

    def verify(rows: int) -> float:
        shape = shape_of(rows, limits)
        assert shape
        return timer.once(shape)

    costs = CostModel(_curve(rows_to_measure(limits, captured), verify))
    if draft:
        steps, topk = draft.tree.steps, draft.tree.topk

        def one_pass(rows: int) -> float:
            shape = BatchShape([1] * (rows // topk), [])
            return max(timer.extra(shape, shape, depth=steps), 1e-6) / steps

        sizes = [topk * n for n in (1, 2, 8, 32, 128) if n <= limits.seats]
        costs.draft = _rising(_until_long(sizes, one_pass, _LONG_STEP / 8))
    few, rows = min(limits.seats, 4), min(limits.width, 4)
    narrow, wide = BatchShape([1] * few, []), BatchShape([rows] * few, [])
    context = max(min(_LONG_CONTEXT, longest // few), 1)
    costs.per_request = timer.extra(shape_of(few, limits) or narrow, narrow) / few
    one, many = (timer.extra(shape, shape, context) / (few * context) for shape in (narrow, wide))
    costs.per_pair = max(many - one, 0) / max(rows - 1, 1)
    costs.per_key = max(one - costs.per_pair, 0)
    return costs


def _curve(sizes: list[int], once: Callable[[int], float]) -> Curve:
    """The sizes take turns. Timed one after another, a slow spell of the machine would pass for a step in the curve."""

    def unless_long(rows: int) -> float:
        return seconds if (seconds := once(rows)) <= _LONG_STEP else min(seconds, once(rows))

    best = _until_long(sizes, unless_long, _LONG_STEP)
    for longest in (_LONG_STEP, _LONG_STEP / 2):
        best |= {rows: min(seconds, once(rows)) for rows, seconds in best.items() if seconds <= longest}
    return _rising(best)


def _until_long(sizes: list[int], measure: Callable[[int], float], enough: float) -> dict[int, float]:
    seconds = {}
    for rows in sizes:
        seconds[rows] = measure(rows)
        if seconds[rows] > enough and rows >= 16:
            break
    return seconds


def _rising(seconds: dict[int, float]) -> Curve:
    """Noise only ever adds time, and more rows are never faster."""
    return Curve(list(seconds), list(accumulate(reversed(seconds.values()), min))[::-1])


class _Timer:
    """Runs made-up requests on pages that nobody holds yet."""

    def __init__(self, loaded: Loaded, page_size: int) -> None:
        self._runner, self._page_size = loaded.runner, page_size
        self._pages = min(len(loaded.pool) - 1, _PAGES_USED)
        self._lead = int(bool(loaded.draft and not loaded.draft.head))

    def extra(self, base: BatchShape, shape: BatchShape, context: int = 0, depth: int = 0) -> float:
        """What a step takes beyond `base`. The two are timed in pairs, as the machine's speed drifts by more."""
        return max(statistics.median(self.once(shape, context, depth) - self.once(base) for _ in range(3)), 0)

    def once(self, shape: BatchShape, context: int = 0, depth: int = 0) -> float:
        absorbs, work = bool(depth or not self._lead), []
        for seat, rows in enumerate(shape.decodes):
            tree = Tree(list(range(rows - 1)), [0] * (rows - 1)) if rows > 1 else None
            work.append(Work(seat, 1, rows - 1, drafts=depth, tree=tree, absorbs=absorbs))
        work += [Work(seat, rows, absorbs=absorbs) for seat, rows in enumerate(shape.chunks, len(work))]
        seatings = [Seating(w.seat, (), context, Sampling(1), absorbed=context + self._lead) for w in work]
        grants = [PageGrant(w.seat, 0, self._some_pages(w.seat, context + w.known + w.guesses)) for w in work]
        self._runner.seat(Plan.of(seatings, grants))
        plan = Plan.of(work=work, phase=Phase.PROMPT if shape.chunks else Phase.DECODE, depth=depth)
        began = time.perf_counter()
        self._runner.launch(plan).land()
        return time.perf_counter() - began

    def _some_pages(self, seat: int, slots: int) -> list[int]:
        return [1 + (seat + page) % self._pages for page in range(-(-slots // self._page_size))]


def _read(file: Path, key: str) -> CostModel | None:
    try:
        saved = json.loads(file.read_bytes())
        verify, draft = (Curve(saved[name]["rows"], saved[name]["seconds"]) for name in ("verify", "draft"))
        rates = [saved[name] for name in ("per_request", "per_key", "per_pair")]
        sound = all(
            curve.rows == sorted(set(curve.rows))
            and len(curve.rows) == len(curve.seconds)
            and all(0 < value < math.inf for value in (*curve.rows, *curve.seconds))
            for curve in (verify, draft)
        )
        if (
            sound
            and verify.rows
            and all(0 <= rate < 1 for rate in rates)
            and (saved["format"], saved["key"]) == (FORMAT, key)
        ):
            return CostModel(verify, draft, *rates)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        pass
    log.info("Ignoring %s, which is damaged or out of date", file)
    return None


def _write(file: Path, key: str, costs: CostModel) -> None:
    fields = dataclasses.asdict(costs)
    kept = {name: fields[name] for name in ("verify", "draft", "per_request", "per_key", "per_pair")}
    with contextlib.suppress(OSError):  # a read-only home costs only the time to measure again
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps({"format": FORMAT, "key": key} | kept))
        partial.replace(file)
