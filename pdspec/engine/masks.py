"""Runs the requests' grammars on threads, so that no step waits long for one.

A request whose grammar is late sits out steps, and then goes on exactly as it would have.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from pdspec.core.errors import GenerationError
from pdspec.core.step import Tree
from pdspec.sampling.constraint import Constraint
from pdspec.sampling.matcher import mask_bytes
from pdspec.scheduling.sequence import Sequence
from pdspec.spec.fusion import fuse

_MIN_PATIENCE = 0.001  # seconds


@dataclass(frozen=True, slots=True)
class GrammarReady:
    """A request that has been sitting out can go on."""

    id: str


class Masked(NamedTuple):
    """For the root of `tree` and its first draft tokens."""

    tree: Tree
    bits: bytes = b""
    problem: str = ""  # why the root has no mask


_Task = Callable[[Constraint, Tree, int], Masked]


@dataclass(slots=True)
class _Grammar:
    constraint: Constraint
    length: int  # of the request, as far as the constraint has been told
    job: Future[Masked] | None = None  # the latest at that length; at most one runs at a time

    def is_behind(self, sequence: Sequence) -> bool:
        """Whether no job has been started for the request's last token."""
        return not self.job or self.length < len(sequence.tokens)

    def has_only_refined(self) -> bool:
        return self.job is not None and self.job.done() and _lacks_masks(self.job.result())


class Masker:
    def __init__(
        self,
        vocab_size: int,
        max_requests: int,
        on_ready: Callable[[GrammarReady], None],
        others_wait: Callable[[int], bool],
    ) -> None:
        """`others_wait(n)` says whether the engine has anything to do besides n late requests."""
        self.mask_bytes = mask_bytes(vocab_size)
        self.patience = 0.0  # the seconds for which a step may wait
        self._on_ready = on_ready
        self._others_wait = others_wait
        self._grammars: dict[Sequence, _Grammar] = {}
        # A slow grammar keeps its thread, even after its request has gone. Threads start on demand.
        self._threads = ThreadPoolExecutor(2 * max_requests, "masks")

    def __bool__(self) -> bool:
        return bool(self._grammars)

    def add(self, sequence: Sequence, constraint: Constraint) -> None:
        self._grammars[sequence] = _Grammar(constraint, len(sequence.request.tokens))

    def forget(self, sequence: Sequence) -> None:
        self._grammars.pop(sequence, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def refine(self, trees: dict[Sequence, Tree], max_draft_tokens: int) -> dict[Sequence, Tree]:
        """Each tree less what its grammar forbids, plus what it forces. Late requests are left out."""
        for sequence, tree in trees.items():
            if self._grammars[sequence].is_behind(sequence):  # else it sat out, and keeps its tree
                self._start(sequence, _refine, tree, max_draft_tokens)
        results = self._collect(trees, self.patience)
        return {sequence: masked.tree for sequence, masked in results.items()}

    def masks(self, wanted: dict[Sequence, tuple[Tree, int]], patience: float) -> dict[Sequence, Masked]:
        """For each tree's root, and at most so many of its draft tokens. Late requests are left out."""
        for sequence, (tree, num_draft_tokens) in wanted.items():
            grammar = self._grammars[sequence]
            if grammar.is_behind(sequence) or grammar.has_only_refined():
                self._start(sequence, _mask, tree, num_draft_tokens)
        found = {}
        for sequence, masked in self._collect(wanted, patience).items():
            if _lacks_masks(masked):
                self._on_ready(GrammarReady(sequence.id))
                continue
            tree, num_draft_tokens = wanted[sequence]
            nodes = 1  # the root's mask holds under any tree
            if _same(masked.tree, tree):
                nodes += num_draft_tokens
            found[sequence] = masked._replace(bits=masked.bits[: nodes * self.mask_bytes])
        return found

    def _start(self, sequence: Sequence, task: _Task, tree: Tree, num_draft_tokens: int) -> None:
        grammar = self._grammars[sequence]
        new_tokens = sequence.tokens[grammar.length :]
        grammar.length = len(sequence.tokens)

        def job() -> Masked:
            grammar.constraint.advance(new_tokens)
            return task(grammar.constraint, tree, num_draft_tokens)

        grammar.job = self._threads.submit(job)

    def _collect(self, sequences: Iterable[Sequence], patience: float) -> dict[Sequence, Masked]:
        """Waits for `patience` seconds, and then for as long as that holds nobody else up."""
        jobs = {job: sequence for sequence in sequences if (job := self._grammars[sequence].job)}
        patience = max(patience, _MIN_PATIENCE)
        deadline = time.monotonic() + patience
        late = set(jobs)
        while late and (time.monotonic() < deadline or not self._others_wait(len(late))):
            late = wait(late, patience).not_done
        for job in late:
            self._announce_when_done(job, jobs[job])
        return {sequence: job.result() for job, sequence in jobs.items() if job not in late}

    def _announce_when_done(self, job: Future[Masked], sequence: Sequence) -> None:
        ready = GrammarReady(sequence.id)
        job.add_done_callback(lambda _: self._on_ready(ready))


def _refine(constraint: Constraint, tree: Tree, max_draft_tokens: int) -> Masked:
    allowed = constraint.prune(tree)
    forced = constraint.forced(max_draft_tokens)
    return Masked(fuse(allowed, forced, max_draft_tokens))


def _mask(constraint: Constraint, tree: Tree, num_draft_tokens: int) -> Masked:
    try:
        return Masked(tree, constraint.masks(tree, num_draft_tokens))
    except GenerationError as error:
        return Masked(tree, problem=str(error))


def _lacks_masks(masked: Masked) -> bool:
    return not masked.bits and not masked.problem


def _same(first: Tree, second: Tree) -> bool:
    return first.tokens == second.tokens and first.parents == second.parents
