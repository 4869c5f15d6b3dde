"""Where a hybrid model's snapshots are worth taking. Positions are counts of tokens, at page boundaries.

A cached prefix is of use only as far as its last snapshot, and a snapshot is as large as the KV of
a thousand tokens or more. So one is taken only where a later request is likely to resume:

- near a prompt's end, before the generation prompt, which a template may write differently in history
- where a prompt leaves one that is cached or being computed
- near the end of a response, which is not known in advance: each of these replaces the one before
"""

import bisect
from collections.abc import Callable, Iterable

from pdspec.cache.pages import PagePool
from pdspec.core.step import Ints
from pdspec.scheduling.sequence import Sequence

Keys = Callable[[Sequence, int, int], Iterable[bytes]]

_RESPONSE_TOKENS = 32  # between a response's snapshots
_LEAST_BRANCH_TOKENS = 64  # that a snapshot at a branch must save


class SnapshotPolicy:
    def __init__(self, pool: PagePool, keys: Keys, page_size: int, tokens_after_page: int) -> None:
        self._pool = pool
        self._keys = keys
        self._page_size = page_size
        self._tokens_after_page = tokens_after_page
        self._interval = -(-_RESPONSE_TOKENS // page_size) * page_size

    def key(self, sequence: Sequence, position: int) -> bytes | None:
        """That of the page which ends there. None if the request shares nothing."""
        page = position // self._page_size
        return next(iter(self._keys(sequence, page - 1, page)), None) if page else None

    def latest(self, sequence: Sequence, pages: int) -> int:
        """The position of the last cached snapshot within the first `pages`, or 0."""
        for position in range(pages * self._page_size, 0, -self._page_size):
            if self._pool.snapshot(self.key(sequence, position)):
                return position
        return 0

    def prompt_end(self, sequence: Sequence) -> int:
        request = sequence.request
        # A key names the tokens after its page too, and the same prompt again needs its last token's logits.
        left_out = max(request.generation_prompt_len + self._tokens_after_page, 1)
        return max(request.prompt_len - left_out, 0) // self._page_size * self._page_size

    def plan(self, sequence: Sequence, resumed: int, shared: int) -> list[int]:
        """For a prompt that starts at `resumed`, and whose first `shared` tokens another prompt has too."""
        end = self.prompt_end(sequence)
        if end <= resumed or not self.key(sequence, end):
            return []
        if self.is_worth_sharing(resumed, shared) and shared < end:
            return [shared, end]
        return [end]

    def is_worth_sharing(self, resumed: int, shared: int) -> bool:
        return shared - resumed >= _LEAST_BRANCH_TOKENS

    def shared_tokens(self, sequence: Sequence, other: Sequence) -> int:
        """The last position, up to both prompts' ends, at which a snapshot of one would serve the other."""

        def differs(position: int) -> bool:
            key = self.key(sequence, position)
            return key is None or key != self.key(other, position)

        last = min(self.prompt_end(sequence), self.prompt_end(other))
        positions = range(self._page_size, last + 1, self._page_size)
        if not positions or differs(positions[0]):  # so that neither prompt is hashed any further
            return 0
        return bisect.bisect_left(positions, True, key=differs) * self._page_size

    def next_in_response(self, lengths: Ints) -> Ints:
        """For requests of at most so many tokens: the first position that their states cannot have reached."""
        return -(-lengths // self._interval) * self._interval
