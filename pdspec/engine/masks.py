"""Runs the requests' grammars on threads, so that no step waits long for one.

A request whose grammar is late sits out steps until it is done, and then goes on exactly as it would have.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from pdspec.core.errors import GenerationError
from pdspec.core.step import Tree
from pdspec.sampling.constraint import Constraint
from pdspec.scheduling.sequence import Sequence
from pdspec.spec.fusion import fuse

_LEAST_PATIENCE = 0.001  # seconds


@dataclass(frozen=True, slots=True)
class GrammarReady:
    """A request that has been sitting out can go on."""

    id: str


class Masked(NamedTuple):
    """For the root of `tree` and its first guesses."""

    tree: Tree
    bits: bytes = b""
    problem: str = ""  # why the root has no mask


@dataclass(slots=True)
class _Grammar:
    constraint: Constraint
    length: int  # of the request, as far as the constraint has been told
    job: Future[Masked] | None = None  # the latest at that length; there is never more than one under way


class Masker:
    def __init__(
        self, vocab_size: int, seats: int, on_ready: Callable[[GrammarReady], None], others_wait: Callable[[int], bool]
    ) -> None:
        """`others_wait` says whether there is any work but that of so many late requests."""
        self.mask_bytes = -(-vocab_size // 32) * 4
        self.patience = 0.0  # the seconds for which a step may wait
        self._on_ready = on_ready
        self._others_wait = others_wait
        self._grammars: dict[Sequence, _Grammar] = {}
        # A slow grammar keeps its thread, even after its request has gone. They are started only as they are needed.
        self._threads = ThreadPoolExecutor(2 * seats, "masks")

    def __bool__(self) -> bool:
        return bool(self._grammars)

    def add(self, sequence: Sequence, constraint: Constraint) -> None:
        self._grammars[sequence] = _Grammar(constraint, len(sequence.request.tokens))

    def forget(self, sequence: Sequence) -> None:
        self._grammars.pop(sequence, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def refine(self, trees: dict[Sequence, Tree], most: int) -> dict[Sequence, Tree]:
        """Each tree less what its grammar forbids, and with what that forces. Late requests are left out."""
        for sequence, tree in trees.items():
            grammar = self._grammars[sequence]
            if not grammar.job or grammar.length < len(sequence.tokens):  # else it sat out, and keeps its tree
                self._start(sequence, _refine, tree, most)
        return {sequence: masked.tree for sequence, masked in self._collect(trees, self.patience).items()}

    def masks(self, wanted: dict[Sequence, tuple[Tree, int]], patience: float) -> dict[Sequence, Masked]:
        """For each root, and at most so many guesses of each tree. Those later than `patience` are left out."""
        for sequence, (tree, guesses) in wanted.items():
            grammar = self._grammars[sequence]
            job = grammar.job
            if not job or grammar.length < len(sequence.tokens) or (job.done() and _lacks_masks(job.result())):
                self._start(sequence, _mask, tree, guesses)
        found = {}
        for sequence, masked in self._collect(wanted, patience).items():
            tree, guesses = wanted[sequence]
            if _lacks_masks(masked):
                self._on_ready(GrammarReady(sequence.id))
                continue
            nodes = 1 + guesses if _same(masked.tree, tree) else 1  # the root's mask holds under any tree
            found[sequence] = masked._replace(bits=masked.bits[: nodes * self.mask_bytes])
        return found

    def _start(
        self, sequence: Sequence, work: Callable[[Constraint, Tree, int], Masked], tree: Tree, size: int
    ) -> None:
        grammar = self._grammars[sequence]
        new_tokens = sequence.tokens[grammar.length :]
        grammar.length = len(sequence.tokens)

        def job() -> Masked:
            grammar.constraint.advance(new_tokens)
            return work(grammar.constraint, tree, size)

        grammar.job = self._threads.submit(job)

    def _collect(self, sequences: Iterable[Sequence], patience: float) -> dict[Sequence, Masked]:
        jobs = {job: sequence for sequence in sequences if (job := self._grammars[sequence].job)}
        patience = max(patience, _LEAST_PATIENCE)
        deadline = time.monotonic() + patience
        late = set(jobs)
        while late and (time.monotonic() < deadline or not self._others_wait(len(late))):
            late = wait(late, patience).not_done
        for job in late:
            ready = GrammarReady(jobs[job].id)
            job.add_done_callback(lambda _, ready=ready: self._on_ready(ready))  # type: ignore[misc]
        return {sequence: job.result() for job, sequence in jobs.items() if job not in late}


def _refine(constraint: Constraint, tree: Tree, most: int) -> Masked:
    return Masked(fuse(constraint.prune(tree), constraint.forced(most), most))


def _mask(constraint: Constraint, tree: Tree, guesses: int) -> Masked:
    try:
        return Masked(tree, constraint.masks(tree, guesses))
    except GenerationError as error:
        return Masked(tree, problem=str(error))


def _lacks_masks(masked: Masked) -> bool:
    return not masked.bits and not masked.problem


def _same(first: Tree, second: Tree) -> bool:
    return first.tokens == second.tokens and first.parents == second.parents
