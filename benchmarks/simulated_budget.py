"""The budget with a draft model on a simulated GPU, against no speculation and against each fixed depth.

The device's waits are skipped and added to the clock, so a run takes only the host's time. All
variants decode the same text, and a draft is right at the same positions for each of them.
"""

import argparse
import gc
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.simulated_drafts import BLOCK, EAGLE3, DraftModel
from benchmarks.simulator import CHUNK_SIZE, Device, unpredictable, write_model
from pdspec.core import config as c
from pdspec.core import messages as m
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import TextAssets

_DRAFTS = {"EAGLE3": EAGLE3, "block": BLOCK}
_PROMPT = tuple(unpredictable(0, 1024))  # shared, so that the prefix cache sets a batch up quickly
_LONGEST = 8192
_LEAST_TOKENS = 128  # of each request, both for warming up and for timing
_AGAINST_NONE = 0.97
_AGAINST_FIXED = 0.95


class Worker:
    def __init__(self, device: Device, folder: Path, tree: c.TreeShape | None, adaptive: bool = False) -> None:
        """The host cannot tell one draft model from another, so an EAGLE-3 head's config stands for each."""
        target, head = (c.ModelSource(str(path), dummy=True) for path in write_model(folder))
        draft = c.DraftConfig("EAGLE3", head, tree) if tree else None
        config = c.EngineConfig(
            target,
            context_length=_LONGEST,
            speculation=c.SpeculationConfig(draft, adaptive=adaptive),
            scheduler=c.SchedulerConfig(max_running=256, chunk_size=CHUNK_SIZE),
            memory=c.MemoryConfig(max_tokens=1 << 19),
        )
        self._engine = device.start(config, TextAssets("", "", "", (), ""))

    def tokens_per_second(self, batch: int, tokens: int) -> float:
        """Of `batch` streams, over at least `tokens` of theirs, after half as many to warm up."""
        sampling = (Sampling(_LONGEST - len(_PROMPT), seed=1000 * batch + index) for index in range(batch))
        for index, own in enumerate(sampling):
            self._engine.submit(m.Generate(str(index), Request(_PROMPT, len(_PROMPT), own)))
        waiting = {str(index) for index in range(batch)}
        self._engine.on_events = lambda events: waiting.difference_update(event.id for event in events)
        while waiting:
            self._engine.turn()

        self._decode(max(tokens // 2, _LEAST_TOKENS * batch))
        rate = self._decode(max(tokens, _LEAST_TOKENS * batch))
        self._engine.on_events = lambda events: None
        for index in range(batch):
            self._engine.submit(m.Abort(str(index)))
        while self._engine.turn():
            pass
        return rate

    def _decode(self, tokens: int) -> float:
        """Tokens a second, from the reading of one step to that of another."""
        times: list[float] = []
        counted = 0

        def count(events: list[m.Event]) -> None:
            nonlocal counted
            for event in events:
                if not isinstance(event, m.Tokens) or event.finished:
                    raise SystemExit(f"a stream ended early: {event}")
                counted += len(event.tokens) if times else 0
            times.append(time.perf_counter())

        self._engine.on_events = count
        while counted < tokens:
            self._engine.turn()
        return counted / (times[-1] - times[0])


def fixed_trees(full: c.TreeShape) -> dict[str, c.TreeShape]:
    """At each depth, a chain, and a tree with `topk` nodes for each level, up to the full tree's."""
    trees = {}
    for depth in range(1, full.steps + 1):
        trees[f"chain {depth}"] = c.TreeShape(depth, 1, 1 + depth)
        trees[f"tree {depth}"] = c.TreeShape(depth, full.topk, min(1 + depth * full.topk, full.nodes))
    return trees


def compare(device: Device, folder: Path, name: str, plain: dict[int, float], tokens: int) -> bool:
    """Prints a draft model's rows, and says whether all meet the targets. `plain` is by batch size."""
    known: DraftModel = _DRAFTS[name]
    device.draft = known
    budget = Worker(device, folder, known.tree, adaptive=True)
    fixed = {label: Worker(device, folder, tree) for label, tree in fixed_trees(known.tree).items()}
    gc.freeze()  # as a server does
    met = True
    for text, draft in (("known", known), ("unknown", known.on_unknown_text())):
        device.draft = draft
        for batch, plain_rate in plain.items():
            rate = budget.tokens_per_second(batch, tokens)
            others = {label: worker.tokens_per_second(batch, tokens) for label, worker in fixed.items()}
            best = max(others, key=others.__getitem__)
            meets = rate >= _AGAINST_NONE * plain_rate and rate >= _AGAINST_FIXED * others[best]
            met &= meets
            cells = [name, text, batch, f"{rate:.0f}", f"{rate / plain_rate:.3f}", f"{rate / others[best]:.3f}", best]
            for kind in ("chain", "tree"):
                ratios = [own / plain_rate for label, own in others.items() if label.startswith(kind)]
                cells.append(" ".join(f"{ratio:.2f}" for ratio in ratios))
            print("|", " | ".join(map(str, cells)), "|", "met" if meets else "MISSED", "|", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", nargs="+", choices=list(_DRAFTS), default=list(_DRAFTS))
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32, 128, 256])
    parser.add_argument(
        "--tokens",
        type=int,
        default=1024,
        help=f"to time in each case, and at least {_LEAST_TOKENS} of each request (default: %(default)s)",
    )
    args = parser.parse_args()
    if not all(1 <= batch <= 256 for batch in args.concurrency):
        parser.error("--concurrency must be from 1 to 256")
    if not 1 <= args.tokens <= _LONGEST // 2:
        parser.error(f"--tokens must be from 1 to {_LONGEST // 2}")

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    gc.set_threshold(20_000)  # as the commands do
    logging.getLogger("pdspec.spec.monitor").setLevel(logging.ERROR)  # it would warn on the unknown text
    device = Device()
    device.skip_waits()
    columns = ["Draft", "Text", "Requests", "Tokens/s", "x NONE", "x the best fixed", "Which is"]
    columns += ["Chains by depth, x NONE", "Trees by depth, x NONE", "Targets"]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(device, Path(folder), None)
        plain = {batch: worker.tokens_per_second(batch, args.tokens) for batch in args.concurrency}
        met = [compare(device, Path(folder), name, plain, args.tokens) for name in args.drafts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
