"""The admitted requests' pages, for a hybrid model: each also has a recurrent state, and takes snapshots of it."""

import bisect
from collections.abc import Callable, Iterator

import numpy as np

from pdspec.cache.pages import CacheKey, PagePool
from pdspec.cache.tables import PageTables
from pdspec.core.config import SchedulerConfig
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.messages import StatePages
from pdspec.core.step import Ints, SnapshotGrant, StateGrant
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import RecurrentState, Route, Sequence
from pdspec.scheduling.snapshots import SnapshotPolicy
from pdspec.scheduling.stored import StoredPrefix
from pdspec.scheduling.table import RequestTable


class HybridKvManager(KvManager):
    """States, snapshots and KV all take their pages from the one pool.

    A step writes a snapshot as its state passes the position. The pages for that are taken just
    before the step, and only if the pool has them. They enter the cache once the step has been read.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pool: PagePool,
        table: RequestTable,
        draft: DraftNeeds,
        tables: PageTables,
        context_length: int,
    ) -> None:
        super().__init__(config, pool, table, draft, tables, context_length)
        self._policy = SnapshotPolicy(pool, self.keys, config.page_size, draft.tokens_after_page)
        self._awaited = np.zeros(config.max_running, np.int64)  # the position of each one's latest snapshot
        self._starting: set[Sequence] = set()  # the device has yet to be given their states
        self._planning: dict[Sequence, None] = {}  # their prompts are still being scheduled
        self._holding: dict[Sequence, None] = {}  # they hold the pages of a snapshot, to read or to write
        self._cancelled: set[Sequence] = set()  # the device has yet to hear that it must not write one

    def pages_to_admit(self, sequence: Sequence, shared: int) -> int:
        return super().pages_to_admit(sequence, shared) + self.tables.state_pages

    def resumable(self, sequence: Sequence, matched: int) -> int:
        return self._policy.latest(sequence, matched) // self.page_size

    def stored_prefix(self, sequence: Sequence, reusable: int, is_kept: Callable[[CacheKey], bool]) -> StoredPrefix:
        keys = super().stored_prefix(sequence, reusable, is_kept).keys
        for pages in range(len(keys), 0, -1):
            snapshot = CacheKey(keys[pages - 1].key, is_snapshot=True)
            if is_kept(snapshot):
                return StoredPrefix(pages, (*keys[:pages], snapshot))
        return StoredPrefix()

    def keys_in_use(self, sequence: Sequence) -> Iterator[CacheKey]:
        yield from (CacheKey(key, is_snapshot=True) for key in _state(sequence).keys)
        yield from super().keys_in_use(sequence)

    def follows_another(self, sequence: Sequence, resumable: int, reusable: int) -> bool:
        """If a running prompt has yet to reach the point where the two part, it takes a snapshot there."""
        resumed = resumable * self.page_size
        for other, shared in self._running_prompts(sequence):
            if not self._policy.is_worth_sharing(resumed, shared) or shared > reusable * self.page_size:
                continue
            state = _state(other)
            if resumed <= self._table.next_position(other.req_index) < shared and shared not in state.planned:
                bisect.insort(state.planned, shared)
                self._planning[other] = None
            if shared in state.planned or any(each.position == shared for each in state.pending):
                return True
        return False

    def acquire(self, sequence: Sequence, reusable: int, spare: int) -> bool:
        matched = self.pool.match(self.keys(sequence, 0, reusable))
        resumed = self._policy.latest(sequence, matched)
        key = self._policy.key(sequence, resumed)
        state = RecurrentState(resumed=resumed, keys=[key] if key else [])
        if sequence.route is Route.INBOUND:  # its state comes from the peer, so all the KV that is cached serves
            self.pool.touch(key)
            return self._acquire(sequence, state, matched, spare)
        if not self._resume(sequence, state, key, spare):
            return False
        shared = max([matched * self.page_size, *(shared for _, shared in self._running_prompts(sequence))])
        state.planned = self._policy.plan(sequence, resumed, shared)
        return True

    def add_request(self, sequence: Sequence) -> None:
        super().add_request(sequence)
        state = _state(sequence)
        self._awaited[sequence.req_index] = 0
        self._starting.add(sequence)
        if state.planned:
            self._planning[sequence] = None
        if state.source:
            self._holding[sequence] = None

    def cached_tokens(self, sequence: Sequence) -> int:
        return _state(sequence).resumed

    def fit_chunks(self, req_indices: list[int], shares: list[int]) -> list[int]:
        table = self._table
        fitted = []
        for req_index, share in zip(req_indices, shares, strict=True):
            planned = _state(table.sequences[req_index]).planned
            if len(planned) > 1:  # a step writes one snapshot of a request
                share = min(share, planned[1] - 1 - table.next_position(req_index))
            # A late grammar withdraws its request from a step, and a state can give back only its last token.
            if table.constrained[req_index] and 1 < share == table.uncomputed(req_index):
                share -= 1
            fitted.append(share)
        return fitted

    def state_updates(
        self, req_indices: Ints, num_scheduled_tokens: Ints, num_draft_tokens: Ints
    ) -> tuple[list[StateGrant], list[SnapshotGrant]]:
        """A state's pages are first written in its request's own step, so that they stay held until that is read."""
        states = []
        snapshots = {}
        if self._starting or self._planning or self._cancelled:
            for req_index, count in zip(req_indices.tolist(), num_scheduled_tokens.tolist(), strict=True):
                sequence = self._table.sequences[req_index]
                if sequence in self._starting:
                    states.append(self._start(sequence))
                if sequence in self._cancelled:
                    self._cancelled.remove(sequence)
                    snapshots[req_index] = SnapshotGrant(req_index, 0, ())
                if sequence in self._planning and (grant := self._prompt_snapshot(sequence, count)):
                    snapshots[req_index] = grant
        if self._prefix_cache:
            for grant in self._response_snapshots(req_indices, num_scheduled_tokens, num_draft_tokens):
                snapshots[grant.req_index] = grant
        return states, list(snapshots.values())

    def advance(self, req_indices: Ints) -> None:
        super().advance(req_indices)
        if not self._holding:
            return
        advanced = set(req_indices.tolist())
        for sequence in [each for each in self._holding if each.req_index in advanced]:
            state = _state(sequence)
            if self._table.computed[sequence.req_index] > state.resumed:
                self._release_source(state)
            while state.pending and state.pending[0].position <= self._table.computed[sequence.req_index]:
                self._publish_snapshot(sequence, state.pending.pop(0))
            if not state.pending and not state.source:
                del self._holding[sequence]

    def states_to_send(self, sequence: Sequence) -> tuple[StatePages, ...]:
        """The snapshot goes too, so that the peer can compute the prompt's other samples and its next turn."""
        states = [self._state_to_transfer(sequence)]
        position = self._policy.prompt_end(sequence)
        if pages := self.pool.snapshot(self._policy.key(sequence, position)):
            states.append(StatePages(position, pages))
        return tuple(states)

    def states_to_receive(self, sequence: Sequence, offered: tuple[StatePages, ...]) -> tuple[StatePages, ...]:
        position = self._policy.prompt_end(sequence)
        if any(each.position == position for each in offered):
            self._await_snapshot(sequence, position)
        return self._state_to_transfer(sequence), *_state(sequence).pending

    def trim(self, req_indices: Ints, pages: Ints) -> None:
        super().trim(req_indices, pages)
        for sequence in self._holding:
            if self._table.running[sequence.req_index] and _state(sequence).pending:
                self._release_pending(_state(sequence))
                self._awaited[sequence.req_index] = 0
                self._cancelled.add(sequence)

    def release(self, sequence: Sequence) -> None:
        """Its snapshots count as used just before its pages, so none outlasts the pages that lead to it."""
        state = _state(sequence)
        self._release_source(state)
        self._release_pending(state)
        self.pool.release(state.pages)
        for key in state.keys:
            self.pool.touch(key)
        self._starting.discard(sequence)
        self._cancelled.discard(sequence)
        self._planning.pop(sequence, None)
        self._holding.pop(sequence, None)
        sequence.state = None
        super().release(sequence)

    def _publish(self, sequence: Sequence, first: int, end: int, with_draft: int) -> None:
        """Pages computed again for want of a snapshot replace the old ones, which may be the next to be evicted."""
        for key in self.keys(sequence, first, end):
            self.pool.discard(key)
        super()._publish(sequence, first, end, with_draft)

    def _resume(self, sequence: Sequence, state: RecurrentState, key: bytes | None, spare: int) -> bool:
        """The state starts as a copy of the snapshot. With no room for both, it takes the snapshot's own pages."""
        hits = state.resumed // self.page_size
        snapshot = self.pool.snapshot(key)
        is_shared = bool(snapshot) and self.pool.is_held(snapshot[0])
        self.pool.hold(snapshot)
        if self._acquire(sequence, state, hits, spare):
            state.source = snapshot
            return True
        state.pages = list(snapshot)
        if snapshot and not is_shared and self._acquire(sequence, state, hits, spare):
            self.pool.forget_snapshot(key)
            return True
        self.pool.release(snapshot)
        return False

    def _acquire(self, sequence: Sequence, state: RecurrentState, hits: int, spare: int) -> bool:
        count = self._prompt_pages(sequence)
        missing = self.tables.state_pages - len(state.pages)
        acquired = self.pool.acquire(count + missing, self.keys(sequence, 0, hits), spare)
        if not acquired:
            return False
        pages, sequence.hits = acquired
        sequence.pages = pages[:count]
        sequence.state = state
        state.pages += pages[count:]
        state.is_new = not hits and sequence.route is not Route.INBOUND
        return True

    def _running_prompts(self, sequence: Sequence) -> Iterator[tuple[Sequence, int]]:
        """Each that has not been read to its end, and how many tokens `sequence` shares with it."""
        table = self._table
        for req_index in np.flatnonzero(table.running & (table.computed < table.prompt_len)).tolist():
            other = table.sequences[req_index]
            yield other, self._policy.shared_tokens(sequence, other)

    def _state_to_transfer(self, sequence: Sequence) -> StatePages:
        """Without the pages that hold only a tree's inputs."""
        pages = _state(sequence).pages[: self.tables.snapshot_pages]
        return StatePages(len(sequence.request.tokens), tuple(pages))

    def _start(self, sequence: Sequence) -> StateGrant:
        self._starting.remove(sequence)
        state = _state(sequence)
        return StateGrant(sequence.req_index, state.pages, state.source, state.is_new)

    def _prompt_snapshot(self, sequence: Sequence, num_tokens: int) -> SnapshotGrant | None:
        planned = _state(sequence).planned
        if planned[0] > self._table.next_position(sequence.req_index) + num_tokens:
            return None
        position = planned.pop(0)
        if not planned:
            del self._planning[sequence]
        return self._await_snapshot(sequence, position)

    def _response_snapshots(
        self, req_indices: Ints, num_scheduled_tokens: Ints, num_draft_tokens: Ints
    ) -> Iterator[SnapshotGrant]:
        """For the streams that this step may take past their next position."""
        table = self._table
        longest = table.longest(req_indices)
        positions = self._policy.next_in_response(longest)
        surely_computed = (table.computed + table.pending_scheduled)[req_indices]
        due = (positions <= longest + num_draft_tokens) & (positions < table.max_len[req_indices])
        due &= (surely_computed >= table.prompt_len[req_indices]) & (num_scheduled_tokens == 1)
        due &= self._awaited[req_indices] <= surely_computed  # the device waits for one position at a time
        for req_index, position in zip(req_indices[due].tolist(), positions[due].tolist(), strict=True):
            if grant := self._take_pages(table.sequences[req_index], position):
                yield grant

    def _await_snapshot(self, sequence: Sequence, position: int) -> SnapshotGrant | None:
        """Of a prompt, unless the cache has it."""
        key = self._policy.key(sequence, position)
        if not key or self.pool.snapshot(key):
            return None
        return self._take_pages(sequence, position)

    def _take_pages(self, sequence: Sequence, position: int) -> SnapshotGrant | None:
        acquired = self.pool.acquire(self.tables.snapshot_pages)
        if not acquired:
            return None
        pages = tuple(acquired[0])
        _state(sequence).pending.append(StatePages(position, pages))
        self._holding[sequence] = None
        self._awaited[sequence.req_index] = position
        return SnapshotGrant(sequence.req_index, position, pages)

    def _publish_snapshot(self, sequence: Sequence, snapshot: StatePages) -> None:
        state = _state(sequence)
        key = self._policy.key(sequence, snapshot.position)
        if key and self._table.finite[sequence.req_index]:
            self.publish(np.array([sequence.req_index]), leaving=True)
            is_first = self.pool.publish_snapshot(snapshot.pages, key)
            if snapshot.position > sequence.request.prompt_len:
                if state.replaceable:
                    state.keys.remove(state.replaceable)
                    self.pool.forget_snapshot(state.replaceable)
                state.replaceable = key if is_first else None
            else:  # of a response's, the tiers hear only of the last, when it ends
                self.pool.on_published(CacheKey(key, is_snapshot=True))
            state.keys.append(key)
        self.pool.release(snapshot.pages)

    def _release_source(self, state: RecurrentState) -> None:
        self.pool.release(state.source)
        state.source = ()

    def _release_pending(self, state: RecurrentState) -> None:
        for snapshot in state.pending:
            self.pool.release(snapshot.pages)
        state.pending.clear()


def _state(sequence: Sequence) -> RecurrentState:
    assert sequence.state
    return sequence.state
