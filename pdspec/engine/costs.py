"""Seeds the cost model by timing real steps, and keeps the result on disk for the next start."""

import contextlib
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

import numpy as np

from pdspec.core import progress
from pdspec.core.config import EngineConfig, TreeShape
from pdspec.core.request import Sampling
from pdspec.core.step import Ints, NewRequest, PageGrant, Phase, SchedulerEntry, SchedulerOutput, StateGrant, Tree
from pdspec.core.worker import COLOCATED, TextAssets
from pdspec.engine.sample_text import sample_tokens
from pdspec.runner.load import Loaded
from pdspec.spec.cost import CostModel, Curve
from pdspec.spec.cost_shapes import BatchShape, Limits, filling, shape_of, sizes_to_measure

log = logging.getLogger(__name__)

FORMAT = 1
_METHOD = 2  # of measuring. It is in the key, so that what was measured in another way is measured again
# Seconds. By then time grows in proportion to tokens, and measuring more only delays the start.
_LONG_STEP = 0.25
_LONG_CONTEXT = 1024
_PAGES_USED = 128
_STATES_USED = 8  # more than a processor's cache holds
_TEXT_STRIDE = 53  # tokens
_DRAFT_BATCHES = (1, 2, 8, 32, 128)
_DRAFT_ROUNDS = 5
# Of a plain step. Refits only multiply, so a level that noise had made free would stay so.
_LEAST_LEVEL = 0.002
_LEAST_FOR_TOKENS = 0.5  # of a step, however much noise has put into the time for its requests
_CURVES = ("verify", "first_level", "draft")  # their names in the file; the last is for further levels
_RATES = ("per_request", "per_key", "per_pair")
_ROUGH_GPU = 128, 0.01  # the tokens at which the curve turns upwards, and the seconds before that
_ROUGH_CPU = 4, 0.05


def decode_graphs(loaded: Loaded) -> list[tuple[int, int]]:
    """As in CostModel.graphs."""
    decode_shapes = [shape for shape in loaded.runner.graphs.shapes if shape.phase is Phase.DECODE]
    return sorted({(shape.num_tokens, shape.requests) for shape in decode_shapes})


def seed_costs(config: EngineConfig, loaded: Loaded, text: TextAssets) -> CostModel:
    graphs = decode_graphs(loaded)
    key = _cache_key(config, loaded, graphs)
    file = None
    costs = None
    if config.cache_dir:
        file = Path(config.cache_dir, f"costs-{key[:16]}.json")
        costs = _read(file, key)
    if not costs:
        began = time.monotonic()
        # A dense model takes as long over any tokens, and a large tokenizer is slow to load.
        tokens = sample_tokens(text, loaded.target.config.vocab_size) if _has_experts(loaded) else [0]
        costs = _measure(config, loaded, graphs, tokens)
        log.info("Measured step costs in %.1f s", time.monotonic() - began)
        if file:
            _write(file, key, costs)
    return costs


def rough_costs(device: str) -> CostModel:
    """Bound by reading the weights up to some number of tokens, and by arithmetic beyond.

    The draft model is a tenth of the target's size.
    """
    ridge, seconds = _ROUGH_GPU if device == "cuda" else _ROUGH_CPU
    num_tokens = [2**power for power in range(12)]
    verify = [seconds * (1 + (n / ridge) ** 3) ** (1 / 3) for n in num_tokens]
    level = [each / 10 for each in verify]
    return CostModel(Curve(num_tokens, verify), Curve(num_tokens, level), Curve(num_tokens, level.copy()))


def _has_experts(loaded: Loaded) -> bool:
    return any(network.moe for network in loaded.sizes.networks)


def _cache_key(config: EngineConfig, loaded: Loaded, graphs: list[tuple[int, int]]) -> str:
    networks = (
        loaded.target.config,
        loaded.draft and loaded.draft.identity,
        loaded.dtype,
        loaded.sizes.draft_quantization,
    )
    layout = config.device.tp_size, config.device.ep_size, config.device.nnodes
    settings = config.role == COLOCATED, config.threads, layout, config.scheduler, graphs
    trees = config.speculation.max_nodes, config.speculation.draft and config.speculation.draft.tree
    return hashlib.sha256(repr((_METHOD, networks, loaded.machine, settings, trees)).encode()).hexdigest()


@progress.stage("Measuring step costs")
def _measure(config: EngineConfig, loaded: Loaded, graphs: list[tuple[int, int]], tokens: list[int]) -> CostModel:
    scheduler = config.scheduler
    pool_tokens = loaded.sizes.tables.slots(len(loaded.pool) - 1)
    longest = min(loaded.context_length, pool_tokens) - 1
    num_prompt_tokens = min(scheduler.chunk_size, longest) if config.role == COLOCATED else 0
    limits = Limits(scheduler.max_running, config.speculation.max_nodes, num_prompt_tokens, longest)
    timer = _Timer(loaded, scheduler.page_size, tokens)

    few = min(limits.max_requests, 4)
    nodes = min(limits.max_nodes, 4)
    narrow = BatchShape([1] * few, [])
    wide = BatchShape([nodes] * few, [])

    fewest_requests = dict(reversed(graphs))  # of the graphs with each number of tokens
    pairs = [(requests, size) for size, requests in graphs if requests > fewest_requests[size]]
    if pairs:  # two graphs that differ only in their requests
        requests, size = max(pairs)
        fewer = fewest_requests[size]
        per_request = timer.extra(filling(size, fewer), filling(size, requests)) / (requests - fewer)
    else:
        per_request = timer.extra(shape_of(few, limits) or narrow, narrow) / few

    def verify(num_tokens: int) -> float:
        shape = shape_of(num_tokens, limits)
        if num_tokens in fewest_requests:  # any other shape might be padded to a larger graph
            shape = filling(num_tokens, fewest_requests[num_tokens])
        assert shape
        seconds = timer.once(shape)
        for_requests = per_request * (len(shape.decodes) + len(shape.chunks))
        return max(seconds - for_requests, _LEAST_FOR_TOKENS * seconds)

    def draft_step(requests: int, depth: int) -> float:
        return timer.once(BatchShape([1] * requests, []), depth=depth)

    costs = CostModel(_curve(sizes_to_measure(limits, fewest_requests), verify), per_request=per_request)
    if draft := config.speculation.draft:
        batches = _draft_batches(limits.max_requests, [requests for _, requests in graphs])
        costs.first_level, costs.further_level = _level_curves(batches, draft.tree, draft_step)

    context = max(min(_LONG_CONTEXT, longest // few), 1)
    narrow_per_key = timer.extra(narrow, narrow, context) / (few * context)
    wide_per_key = timer.extra(wide, wide, context) / (few * context)
    costs.per_pair = max(wide_per_key - narrow_per_key, 0) / max(nodes - 1, 1)
    costs.per_key = max(narrow_per_key - costs.per_pair, 0)
    return costs


def _draft_batches(max_requests: int, captured: list[int]) -> list[int]:
    """Each fills its graph, which would take as long for fewer requests."""
    batches = set()
    for requests in (*_DRAFT_BATCHES, max_requests):
        if requests <= max_requests:
            batches.add(min((size for size in captured if size >= requests), default=requests))
    return sorted(batches)


def _level_curves(batches: list[int], tree: TreeShape, once: Callable[[int, int], float]) -> tuple[Curve, Curve]:
    """The first level's, and each further one's. `once` times a step, given its requests and its depth."""
    first = {}
    further = {}
    for requests in batches:
        best = dict.fromkeys((0, 1, tree.steps), math.inf)
        spent = 0.0
        for finished in range(_DRAFT_ROUNDS):
            if finished >= 2 and spent > 2 * _LONG_STEP:
                break
            for depth in best:  # they take turns, as the machine's speed drifts
                seconds = once(requests, depth)
                best[depth] = min(best[depth], seconds)
                spent += seconds
        least = _LEAST_LEVEL * best[0]
        num_tokens = requests * tree.topk
        first[num_tokens] = max(best[1] - best[0], least)
        further[num_tokens] = first[num_tokens]  # with one level, it prices only catching up
        if tree.steps > 1:
            further[num_tokens] = max((best[tree.steps] - best[1]) / (tree.steps - 1), least)
        if best[tree.steps] > _LONG_STEP / 2 and requests >= 8:
            break
    return _never_falling(first), _never_falling(further)


def _never_falling(seconds: dict[int, float]) -> Curve:
    """For differences of times, which noise can make too small. A larger batch's has more noise."""
    return Curve(list(seconds), list(accumulate(seconds.values(), max)))


def _curve(sizes: list[int], once: Callable[[int], float]) -> Curve:
    """The sizes take turns. Otherwise a slow spell of the machine would pass for a step in the curve."""

    def twice_if_long(num_tokens: int) -> float:
        seconds = once(num_tokens)
        if seconds > _LONG_STEP:
            return min(seconds, once(num_tokens))
        return seconds

    best = _until_long(sizes, twice_if_long, _LONG_STEP)
    for longest in (_LONG_STEP, _LONG_STEP / 2):
        for num_tokens, seconds in best.items():
            if seconds <= longest:
                best[num_tokens] = min(seconds, once(num_tokens))
    return _rising(best)


def _until_long(sizes: list[int], measure: Callable[[int], float], enough: float) -> dict[int, float]:
    seconds = {}
    for num_tokens in sizes:
        seconds[num_tokens] = measure(num_tokens)
        if seconds[num_tokens] > enough and num_tokens >= 16:
            break
    return seconds


def _rising(seconds: dict[int, float]) -> Curve:
    """Noise only ever adds time, and more tokens are never faster."""
    return Curve(list(seconds), list(accumulate(reversed(seconds.values()), min))[::-1])


class _Timer:
    """Runs made-up requests on pages that nobody holds yet."""

    def __init__(self, loaded: Loaded, page_size: int, tokens: list[int]) -> None:
        """Each request continues `tokens` from a place of its own."""
        self._tokens = np.array(tokens)
        self._runner = loaded.runner
        self._page_size = page_size
        self._tables = loaded.sizes.tables.count
        self._state_pages = loaded.sizes.tables.state_pages
        self._pages = min(len(loaded.pool) - 1 - self._state_pages, _PAGES_USED * self._tables)
        self._states = min((len(loaded.pool) - 1 - self._pages) // max(self._state_pages, 1), _STATES_USED)
        self._draft_slots_ahead = loaded.sizes.draft_slots_ahead
        self._least_context = int(_has_experts(loaded))  # a sequence's first token is routed like no other

    def extra(self, base: BatchShape, shape: BatchShape, context: int = 0) -> float:
        """What a step takes beyond `base`. They are timed in pairs, as the machine's speed drifts."""
        differences = [self.once(shape, context) - self.once(base) for _ in range(3)]
        return max(statistics.median(differences), 0)

    def once(self, shape: BatchShape, context: int = 0, depth: int = 0) -> float:
        entries = self._entries(shape, depth)
        context = max(context, self._least_context)
        draft_computed = context + self._draft_slots_ahead
        new_requests = []
        grants = []
        for entry in entries:
            tokens = self._text(entry.req_index, -context, entry.num_scheduled_tokens)
            new_requests.append(
                NewRequest(entry.req_index, tokens, context, Sampling(1), draft_computed=draft_computed)
            )
            slots = context + entry.num_scheduled_tokens + entry.num_draft_tokens
            grants.append(PageGrant(entry.req_index, 0, self._some_pages(entry.req_index, slots)))
        self._runner.add_requests(SchedulerOutput.of(new_requests, grants, states=self._some_states(entries)))

        phase = Phase.PROMPT if shape.chunks else Phase.DECODE
        scheduler_output = SchedulerOutput.of(entries=entries, phase=phase, depth=depth)
        began = time.perf_counter()
        self._runner.launch(scheduler_output).wait()
        return time.perf_counter() - began

    def _entries(self, shape: BatchShape, depth: int) -> list[SchedulerEntry]:
        draft_extends = bool(depth or not self._draft_slots_ahead)
        entries = []
        for req_index, nodes in enumerate(shape.decodes):
            count = nodes - 1
            # Siblings differ, as a real tree's do.
            siblings = dict.fromkeys([*self._text(req_index, 1, 2 * nodes).tolist(), *range(count)])
            tree = Tree(list(siblings)[:count], [0] * count) if count else None
            entry = SchedulerEntry(req_index, 1, count, next_tree_size=depth, tree=tree, draft_extends=draft_extends)
            entries.append(entry)
        for req_index, num_tokens in enumerate(shape.chunks, len(entries)):
            entries.append(SchedulerEntry(req_index, num_tokens, draft_extends=draft_extends))
        return entries

    def _text(self, req_index: int, start: int, end: int) -> Ints:
        """A request's tokens, counted from the first that its step computes."""
        return self._tokens.take(np.arange(start, end) + req_index * _TEXT_STRIDE, mode="wrap")

    def _some_states(self, entries: list[SchedulerEntry]) -> list[StateGrant]:
        if not self._state_pages:
            return []
        grants = []
        for entry in entries:
            first = 1 + self._pages + entry.req_index % self._states * self._state_pages
            pages = list(range(first, first + self._state_pages))
            grants.append(StateGrant(entry.req_index, pages, is_new=entry.req_index < self._states))
        return grants

    def _some_pages(self, req_index: int, slots: int) -> list[int]:
        count = -(-slots // self._page_size) * self._tables
        first = req_index * self._tables
        return [1 + (first + page) % self._pages for page in range(count)]


def _read(file: Path, key: str) -> CostModel | None:
    try:
        saved = json.loads(file.read_bytes())
        saved = {"first_level": saved["draft"]} | saved  # the format's first files priced all levels alike
        curves = [Curve(list(saved[name]["rows"]), list(saved[name]["seconds"])) for name in _CURVES]
        verify, first_level, further_level = curves
        rates = [saved[name] for name in _RATES]
        current = saved["format"] == FORMAT and saved["key"] == key
        sound = all(map(_is_sound, curves)) and all(0 <= rate < 1 for rate in rates)
        if current and sound and verify.num_tokens:
            return CostModel(verify, first_level, further_level, *rates)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        pass
    log.info("Ignoring %s, which is damaged or out of date", file)
    return None


def _is_sound(curve: Curve) -> bool:
    return (
        curve.num_tokens == sorted(set(curve.num_tokens))
        and len(curve.num_tokens) == len(curve.seconds)
        and all(0 < value < math.inf for value in (*curve.num_tokens, *curve.seconds))
    )


def _write(file: Path, key: str, costs: CostModel) -> None:
    kept: dict[str, object] = {name: getattr(costs, name) for name in _RATES}
    for name, curve in zip(_CURVES, (costs.verify, costs.first_level, costs.further_level), strict=True):
        kept[name] = {"rows": curve.num_tokens, "seconds": curve.seconds}
    with contextlib.suppress(OSError):  # a read-only home costs only the time to measure again
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps({"format": FORMAT, "key": key} | kept))
        partial.replace(file)
