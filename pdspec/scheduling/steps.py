"""Both ends of a step: the plan that is made of the scheduler's choices, and its tokens' way into the requests."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pdspec.core.step import Echo, Entries, Flags, Ints, Phase, Plan
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.table import RequestTable
from pdspec.spec.policy import DraftNeeds


@dataclass(slots=True)
class Schedule:
    plan: Plan
    batch: list[Sequence]  # one for each of the plan's entries
    prompt_rows: int = 0
    admitted: list[Sequence] = field(default_factory=list)  # just seated; for an inbound one, that is its reservation
    revoked: list[Sequence] = field(default_factory=list)  # reservations whose pages the streams needed

    @classmethod
    def empty(cls) -> "Schedule":
        return cls(_NO_PLAN, [])


class Committed(NamedTuple):
    """What a step added to each of its requests."""

    live: Flags  # false for one that has gone, or that sat the step out
    first: Flags  # whether these are its first tokens on this worker
    finished: Flags
    counts: Ints
    tokens: list[tuple[int, ...]]


class Rows(NamedTuple):
    """Some requests' part in the step that is being planned."""

    seats: Ints
    known: Ints
    guesses: Ints
    samples: Flags
    drafting: Flags


_NO_SEATS = np.zeros(0, np.int64)
NO_ROWS = Rows(_NO_SEATS, _NO_SEATS, _NO_SEATS, np.zeros(0, bool), np.zeros(0, bool))
_NO_PLAN = Plan.of()


class Steps:
    def __init__(self, table: RequestTable, kv: KvManager, draft: DraftNeeds) -> None:
        self._table = table
        self._kv = kv
        self._draft = draft

    def launch(self, rows: Rows, phase: Phase, depth: int) -> Schedule:
        """Makes the plan, and counts it as pending."""
        if not len(rows.seats):
            return Schedule.empty()
        table = self._table
        seats = rows.seats
        grows = rows.drafting if phase is Phase.RESUME else rows.drafting & rows.samples
        tree = self._draft.tree
        # Only a model that needs nothing but tokens may lag, and not over pages that are to be handed over.
        absorbs = rows.drafting | table.outbound[seats] | (not self._draft.lead)
        entries = Entries(
            seats=seats,
            known=rows.known,
            guesses=rows.guesses,
            samples=rows.samples.astype(np.int64),
            absorbs=absorbs.astype(np.int64),
            masked=(table.constrained[seats] & rows.samples).astype(np.int64),
            drafts=grows * (tree.guesses_at(depth) if tree else 0),
            lag=table.lag(seats),
            options=(table.options | (table.length < table.min_len))[seats].astype(np.int64),
            logprobs=table.logprobs[seats],
        )
        columns = np.array(entries)
        if tree:
            columns = columns.take(np.argsort(~grows, kind="stable"), axis=1)
        seatings, grants = self._kv.updates()
        plan = Plan(columns, seatings, grants, phase, depth)
        batch = [table.sequences[seat] for seat in plan.work.seats.tolist()]
        if phase is Phase.PROMPT:
            plan.echoes = self._echoes(plan.work, batch)
        table.launch(plan)
        return Schedule(plan, batch)

    def commit(self, schedule: Schedule, tokens: Ints, counts: Ints) -> Committed:
        """Takes the oldest pending step's tokens: [requests, width], of which each request has its count."""
        table = self._table
        work = schedule.plan.work
        seats = work.seats
        table.land(schedule.plan)
        live = table.running[seats] & (work.known + work.absorbs > 0)
        sampled = live & (work.samples > 0)
        lengths = table.length[seats]
        room = table.max_len[seats] - lengths
        counts = np.minimum(counts, room) * sampled
        finished = sampled & (counts == room)

        kept = _rows_of(tokens, counts)
        for entry, (sequence, new) in enumerate(zip(schedule.batch, kept, strict=True)):
            if not sequence.stops.isdisjoint(new):
                count = 1 + next(index for index, token in enumerate(new) if token in sequence.stops)
                kept[entry] = new = new[:count]
                counts[entry] = count
                finished[entry] = True
            sequence.tokens += new
        for entry in finished.nonzero()[0].tolist():
            schedule.batch[entry].finished = True

        table.length[seats] = lengths + counts
        table.computed[seats] += work.known + np.maximum(counts - 1, 0)
        self._absorbed(schedule, live)
        self._kv.publish(seats[live])
        return Committed(live, sampled & (lengths == table.given_len[seats]), finished, counts, kept)

    def _absorbed(self, schedule: Schedule, live: Flags) -> None:
        work = schedule.plan.work
        absorbing = live & (work.absorbs > 0)
        seats = work.seats[absorbing]
        self._table.absorbed[seats] = self._table.computed[seats] + self._draft.lead
        if self._kv.pool.draftless:
            for entry in np.flatnonzero(absorbing & (work.lag > 0)).tolist():
                self._kv.pool.draftless.difference_update(schedule.batch[entry].pages)

    def _echoes(self, work: Entries, batch: list[Sequence]) -> list[Echo]:
        """The prompt tokens that this step's rows must score."""
        echoes = []
        for entry in np.flatnonzero(work.logprobs >= 0).tolist():
            sequence = batch[entry]
            start = int(self._table.computed[sequence.seat] + self._table.pending_known[sequence.seat])
            first = max(start, sequence.unscored)
            end = min(start + int(work.known[entry]) + 1, sequence.request.prompt_len)
            if tokens := sequence.tokens[first + 1 : end]:
                echoes.append(Echo(entry, first - start, tokens))
        return echoes


def _rows_of(tokens: Ints, counts: Ints) -> list[tuple[int, ...]]:
    """The first `counts` of each row. Under load most rows have one token, and those take the quick way."""
    rows: list[tuple[int, ...]] = list(zip(tokens[:, 0].tolist(), strict=True))
    others = (counts != 1).nonzero()[0]
    for entry, row, count in zip(others.tolist(), tokens[others].tolist(), counts[others].tolist(), strict=True):
        rows[entry] = tuple(row[:count])
    return rows
