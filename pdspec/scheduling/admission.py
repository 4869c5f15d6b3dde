"""Chooses which waiting requests get pages."""

from collections.abc import Iterator
from dataclasses import dataclass

from pdspec.core.draft_needs import DraftNeeds
from pdspec.scheduling.chunks import ChunkPolicy
from pdspec.scheduling.images import ImageCache
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.stored import NoTiers
from pdspec.scheduling.waiting import WaitingQueue

PATIENCE = 512  # the steps for which others may pass the first in line
_HEADROOM_TOKENS = 256  # that each stream can still grow by when another request is admitted
_HEADROOM_SHARE = 32  # but at most this part of the pool
# Looked up or allocated. Each costs the host a few microseconds, for which the streams wait.
_PAGES_IN_A_STEP = 4096


@dataclass(slots=True)
class _Match:
    """How far a waiting request's prefix has been looked up in the first page table.

    The next step goes on from there. It is an estimate: admission looks again, in every table.
    """

    pages: int = 0
    shared: int = 0  # of those, the ones that others hold, and so cost the pool nothing
    complete: bool = False


class Admission:
    def __init__(self, kv: KvManager, chunks: ChunkPolicy, draft: DraftNeeds, images: ImageCache) -> None:
        self.waiting = WaitingQueue()
        self.tiers = NoTiers()
        # Whether the last call ran out of time, so that another is due even with no step.
        self.unfinished = False
        self._kv = kv
        self._chunks = chunks
        self._draft = draft
        self._images = images
        self._growth = min(_HEADROOM_TOKENS, kv.tables.slots(kv.pool.total) // _HEADROOM_SHARE)
        self._matches: dict[Sequence, _Match] = {}
        self._deadlines: dict[Sequence, int] = {}  # the step from which nobody passes it
        self._step = 0
        self._allowance = 0  # what is left of _PAGES_IN_A_STEP

    def forget(self, sequence: Sequence) -> None:
        self.tiers.forget(sequence)
        self._matches.pop(sequence, None)
        self._deadlines.pop(sequence, None)

    def admit(self, prompts: list[int], max_requests: int) -> Iterator[Sequence]:
        """Takes up to `max_requests` off the queue, and gives each the pages for its tokens.

        `prompts` has the tokens that each running prompt has left. The caller gives each request
        its index, and adds its tokens to `prompts`, before it asks for the next.
        """
        self._step += 1
        self._allowance = _PAGES_IN_A_STEP
        self.unfinished = False
        if not self.waiting or not max_requests:
            return
        headroom = self._kv.headroom(self._growth)
        first = True
        for sequence in self.waiting.candidates():
            overdue = first and self._overdue(sequence)
            match = self._match(sequence)
            if not match.complete:
                self.unfinished = True
                return
            is_coming = self._awaits_tiers(sequence, match, [] if overdue else prompts, headroom)
            due = not is_coming and (overdue or self._would_run(sequence, match, prompts))
            if due and self._acquire(sequence, match, headroom):
                self.waiting.take(sequence)
                self.forget(sequence)
                yield sequence
                max_requests -= 1
                if not max_requests:
                    return
                headroom = self._kv.headroom(self._growth)
            elif overdue:
                return
            elif first:
                first = False
                self.waiting.put_first(sequence)
                self._deadlines.setdefault(sequence, self._step + PATIENCE)

    def _overdue(self, sequence: Sequence) -> bool:
        """Whether nobody may pass the first in line."""
        deadline = self._deadlines.get(sequence, self._step + 1)
        return sequence.has_output or self._step >= deadline

    def _reusable(self, sequence: Sequence) -> int:
        """How many pages may come from the cache."""
        uncached = 1  # a request that is computed here needs its last token's logits
        if sequence.route is Route.INBOUND:
            uncached = self._draft.tokens_after_page
        num_tokens = min(len(sequence.tokens) - uncached, sequence.first_without_logprob)
        return num_tokens // self._kv.page_size

    def _match(self, sequence: Sequence) -> _Match:
        match = self._matches.setdefault(sequence, _Match())
        match.complete = False
        if self._allowance <= 0:
            return match
        pool = self._kv.pool
        for key in self._kv.keys(sequence, match.pages, self._reusable(sequence)):
            page = pool.lookup(key)
            if page is None:
                break
            match.pages += 1
            if pool.is_held(page):
                match.shared += 1
            self._allowance -= 1
            if self._allowance <= 0:
                return match
        match.complete = True
        return match

    def _awaits_tiers(self, sequence: Sequence, match: _Match, prompts: list[int], headroom: int) -> bool:
        """A prefix is read back only once its request could be admitted with it, so reads do not evict each other."""
        kv = self._kv
        stored = self.tiers.look_up(sequence, self._reusable(sequence))
        if not stored:
            return stored is None
        if kv.pages_to_admit(sequence, match.shared) + headroom > kv.pool.available:
            return False
        left = len(sequence.tokens) - stored * kv.page_size
        if sequence.route is not Route.INBOUND and not self._chunks.has_room(prompts, left):
            return False
        return self.tiers.read(sequence, kv.resumable(sequence, match.pages), headroom)

    def _would_run(self, sequence: Sequence, match: _Match, prompts: list[int]) -> bool:
        if sequence.route is Route.INBOUND:  # a reservation needs no part of a chunk
            return True

        def has_room(cached_pages: int) -> bool:
            return self._chunks.has_room(prompts, len(sequence.tokens) - cached_pages * self._kv.page_size)

        if not has_room(match.pages):
            return False
        resumable = self._kv.resumable(sequence, match.pages)
        if self._kv.follows_another(sequence, resumable, self._reusable(sequence)):
            return False
        if not self._images.can_admit(sequence, resumable * self._kv.page_size):
            return False
        return resumable == match.pages or has_room(resumable)

    def _acquire(self, sequence: Sequence, match: _Match, headroom: int) -> bool:
        kv = self._kv
        needed = kv.pages_to_admit(sequence, match.shared)
        if needed + headroom > kv.pool.available:
            return False
        if kv.acquire(sequence, self._reusable(sequence), spare=headroom):
            self._allowance -= len(sequence.pages)
            return True
        # The pages that it would have shared have been let go.
        if kv.tables.frees_pages:
            match.shared = 0  # the first table may still have them, so a new match would repeat this
        else:
            del self._matches[sequence]
        return False
