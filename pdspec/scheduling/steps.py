"""Both ends of a step: making the scheduler output, and adding the step's tokens to the requests."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.step import BROKEN, Echo, Entries, Flags, Ints, Phase, SchedulerOutput
from pdspec.scheduling.images import ImageCache
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.table import RequestTable


@dataclass(slots=True)
class Schedule:
    scheduler_output: SchedulerOutput
    batch: list[Sequence]  # one for each entry of the scheduler output
    num_prompt_tokens: int = 0
    admitted: list[Sequence] = field(default_factory=list)  # an inbound one now has its reservation
    revoked: list[Sequence] = field(default_factory=list)  # reservations whose pages the streams needed
    preempted: list[Sequence] = field(default_factory=list)

    @classmethod
    def empty(cls) -> "Schedule":
        return cls(_EMPTY_OUTPUT, [])


class Committed(NamedTuple):
    """What a step added to each of its requests."""

    live: Flags  # false for one that has gone, or that sat the step out
    first: Flags  # whether these are its first tokens on this worker
    finished: Flags
    counts: Ints
    tokens: list[tuple[int, ...]]


class Scheduled(NamedTuple):
    """Some requests' part in the step that is being scheduled."""

    req_indices: Ints
    num_scheduled_tokens: Ints
    num_draft_tokens: Ints
    samples: Flags
    drafting: Flags


_NO_REQUESTS = np.zeros(0, np.int64)
_NO_FLAGS = np.zeros(0, bool)
NOTHING_SCHEDULED = Scheduled(_NO_REQUESTS, _NO_REQUESTS, _NO_REQUESTS, _NO_FLAGS, _NO_FLAGS)
_EMPTY_OUTPUT = SchedulerOutput.of()


class Steps:
    def __init__(self, table: RequestTable, kv: KvManager, draft: DraftNeeds, images: ImageCache) -> None:
        self._images = images
        self._table = table
        self._kv = kv
        self._draft = draft

    def launch(self, scheduled: Scheduled, phase: Phase, depth: int) -> Schedule:
        """Makes the scheduler output, and counts its step as pending."""
        if not len(scheduled.req_indices):
            return Schedule.empty()
        table = self._table
        req_indices = scheduled.req_indices
        grows = scheduled.drafting
        if phase is not Phase.RESUME:
            grows = grows & scheduled.samples
        tree = self._draft.tree
        tree_size = tree.num_draft_tokens_at(depth) if tree else 0
        # Only a draft model that reads nothing but tokens may fall behind, and not in pages that a
        # peer will read.
        draft_extends = scheduled.drafting | table.outbound[req_indices] | (not self._draft.draft_slots_ahead)
        entries = Entries(
            req_indices=req_indices,
            num_scheduled_tokens=scheduled.num_scheduled_tokens,
            num_draft_tokens=scheduled.num_draft_tokens,
            samples=scheduled.samples.astype(np.int64),
            draft_extends=draft_extends.astype(np.int64),
            masked=(table.constrained[req_indices] & scheduled.samples).astype(np.int64),
            next_tree_size=grows * tree_size,
            draft_backlog=table.draft_backlog(req_indices),
            options=table.has_options(req_indices).astype(np.int64),
            logprobs=table.logprobs[req_indices],
        )
        columns = np.array(entries)  # [fields, requests]
        if tree and 0 < np.count_nonzero(grows) < len(grows):  # those that draft come first
            columns = columns.take(np.argsort(~grows, kind="stable"), axis=1)
        new_requests, grants = self._kv.updates()
        states, snapshots = self._kv.state_updates(
            req_indices, scheduled.num_scheduled_tokens, scheduled.num_draft_tokens
        )
        scheduler_output = SchedulerOutput(
            columns, new_requests, grants, phase, depth, states=states, snapshots=snapshots
        )
        in_order = scheduler_output.entries.req_indices.tolist()
        batch = [table.sequences[req_index] for req_index in in_order]
        if phase is Phase.PROMPT:
            scheduler_output.echoes = self._echoes(scheduler_output.entries, batch)
            scheduler_output.images = self._images.runs(batch, scheduler_output.entries.num_scheduled_tokens)
        table.launch(scheduler_output)
        return Schedule(scheduler_output, batch)

    def commit(self, schedule: Schedule, tokens: Ints, counts: Ints) -> Committed:
        """Takes the oldest pending step's tokens, [requests, nodes], and how many of each count."""
        table = self._table
        entries = schedule.scheduler_output.entries
        req_indices = entries.req_indices
        table.finish_step(schedule.scheduler_output)
        live = table.running[req_indices] & (entries.num_scheduled_tokens + entries.draft_extends > 0)
        sampled = live & (entries.samples > 0)
        lengths = table.length[req_indices]
        room = table.max_len[req_indices] - lengths
        counts = np.minimum(counts, room) * sampled
        finished = sampled & (counts == room)

        kept = _tokens_of(tokens, counts)
        for entry, (sequence, new) in enumerate(zip(schedule.batch, kept, strict=True)):
            if not sequence.stops.isdisjoint(new):
                count = 1 + next(index for index, token in enumerate(new) if token in sequence.stops)
                kept[entry] = new = new[:count]
                counts[entry] = count
                finished[entry] = True
            sequence.tokens += new
        for entry in finished.nonzero()[0].tolist():
            schedule.batch[entry].finished = True

        table.length[req_indices] = lengths + counts
        table.computed[req_indices] += entries.num_scheduled_tokens + np.maximum(counts - 1, 0)
        if schedule.num_prompt_tokens:  # a chunk that samples nothing does not fail its request
            table.finite[req_indices] &= ~live | (tokens[:, 0] != BROKEN)
            self._images.release_computed()
        self._advance_draft(schedule, live)
        self._kv.advance(req_indices[live])
        first = sampled & (lengths == table.given_len[req_indices])
        return Committed(live, first, finished, counts, kept)

    def _advance_draft(self, schedule: Schedule, live: Flags) -> None:
        entries = schedule.scheduler_output.entries
        extending = live & (entries.draft_extends > 0)
        req_indices = entries.req_indices[extending]
        computed = self._table.computed[req_indices]
        self._table.draft_computed[req_indices] = computed + self._draft.draft_slots_ahead
        if self._kv.pool.draftless:
            for entry in np.flatnonzero(extending & (entries.draft_backlog > 0)).tolist():
                self._kv.pool.draftless.difference_update(schedule.batch[entry].pages)

    def _echoes(self, entries: Entries, batch: list[Sequence]) -> list[Echo]:
        """The prompt tokens whose logprobs this step must give."""
        echoes = []
        for entry in np.flatnonzero(entries.logprobs >= 0).tolist():
            sequence = batch[entry]
            start = self._table.next_position(sequence.req_index)
            first = max(start, sequence.first_without_logprob)
            chunk_end = start + int(entries.num_scheduled_tokens[entry])
            end = min(chunk_end + 1, sequence.request.prompt_len)
            if tokens := sequence.tokens[first + 1 : end]:
                echoes.append(Echo(entry, first - start, tokens))
        return echoes


def _tokens_of(tokens: Ints, counts: Ints) -> list[tuple[int, ...]]:
    """Each request's first `counts` tokens. Under load most have one, and take the quick way."""
    kept: list[tuple[int, ...]] = list(zip(tokens[:, 0].tolist(), strict=True))
    others = (counts != 1).nonzero()[0]
    for entry, own, count in zip(others.tolist(), tokens[others].tolist(), counts[others].tolist(), strict=True):
        kept[entry] = tuple(own[:count])
    return kept
