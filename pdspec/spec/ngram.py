"""Guesses from text seen before: every prompt and every answer on this worker. The trie is in csrc/ngram."""

from collections.abc import Sequence

from pdspec._drafts import Forest, Ngrams, Search
from pdspec.core.config import NgramConfig
from pdspec.core.step import Ints

_MOST_TENANTS = 65536  # beyond this the oldest salt starts afresh
_LONG_PROMPT = 2048  # tokens. Shorter prompts, and answers, are learnt first
_SLICES_AT_ONCE = 32  # about a thousand tokens, or a few milliseconds


class NgramDrafter:
    """Learning happens in the background, and no call waits for it."""

    def __init__(self, config: NgramConfig, seats: int, in_order: bool = False) -> None:
        """With `in_order`, text is learnt in the order given, so that the trie does not depend on timing."""
        self._config = config
        self._ngrams = Ngrams(config.capacity, config.depth, seats)
        self._in_order = in_order
        self._tenants: dict[str, int] = {}
        self._last_tenant = 0

    def seat(self, seat: int, tokens: Sequence[int], salt: str = "") -> None:
        urgent = not self._in_order and len(tokens) <= _LONG_PROMPT
        self._ngrams.open(seat, tokens, self._tenant(salt), urgent)

    def extend(self, seats: Ints, tokens: Ints, counts: Ints) -> None:
        """Each seat has gained its count of `tokens`, which is [seats, width]."""
        self._ngrams.extend(seats, tokens, counts, not self._in_order)

    def catch_up(self) -> bool:
        """Learns a little on this thread. Says whether the trie now has all that it was given."""
        return self._ngrams.catch_up(_SLICES_AT_ONCE)

    def propose(self, seats: Ints, batch: int) -> Forest:
        return self._ngrams.propose(seats, self._search(batch))

    def propose_ahead(self, seats: Ints, batch: int, pending: Forest, guesses: Ints) -> Forest:
        """For seats with a pending step, which verifies so many `guesses` of those trees.

        The new trees follow the tokens that this step is likeliest to commit.
        """
        return self._ngrams.propose(seats, self._search(batch), pending, guesses)

    def reset(self) -> None:
        self._ngrams.reset()

    def _search(self, batch: int) -> Search:
        config = self._config
        return Search(
            min_window=config.min_window_by_batch.get(batch, config.min_window),
            max_window=config.max_window,
            min_breadth=config.min_breadth,
            max_breadth=config.max_breadth,
            breadth_first=config.match_type == "BFS",
            guesses=config.nodes_by_batch.get(batch, config.nodes) - 1,
        )

    def _tenant(self, salt: str) -> int:
        if salt and salt not in self._tenants:
            if len(self._tenants) == _MOST_TENANTS:
                del self._tenants[next(iter(self._tenants))]
            self._tenants[salt] = self._last_tenant = self._last_tenant % (2**31 - 1) + 1
        return self._tenants.get(salt, 0)
