"""Guesses from text seen before: every prompt and every answer on this worker. The trie is in csrc/ngram."""

from collections.abc import Sequence

from pdspec.core.config import NgramConfig
from pdspec.core.plan import Tree

_MOST_TENANTS = 65536  # beyond this the oldest salt starts afresh


class NgramDrafter:
    def __init__(self, config: NgramConfig) -> None:
        from pdspec import _ngram  # a GPU host can run the other drafters without building csrc/

        self._config = config
        self._corpus = _ngram.Corpus(config.capacity, config.depth)
        self._tenants: dict[str, int] = {}
        self._last_tenant = 0

    def learn(self, tokens: Sequence[int], new: int, salt: str = "") -> None:
        """Counts the n-grams that end in the last `new` tokens, in the background."""
        tail = tokens[-(new + self._config.depth) :]
        self._corpus.insert(tail, len(tail) - new, self._tenant(salt))

    def propose(self, contexts: Sequence[Sequence[int]], salts: Sequence[str] = ()) -> list[Tree]:
        config, batch = self._config, len(contexts)
        self._corpus.synchronize()  # so that guesses do not depend on timing
        trees = self._corpus.match(
            [context[-config.max_window :] for context in contexts],
            min_window=config.min_window_by_batch.get(batch, config.min_window),
            max_window=config.max_window,
            min_breadth=config.min_breadth,
            max_breadth=config.max_breadth,
            breadth_first=config.match_type == "BFS",
            guesses=config.nodes_by_batch.get(batch, config.nodes) - 1,
            tenants=[self._tenant(salt) for salt in salts],
        )
        return [Tree(*tree) for tree in trees]

    def reset(self) -> None:
        self._corpus.reset()

    def _tenant(self, salt: str) -> int:
        if salt and salt not in self._tenants:
            if len(self._tenants) == _MOST_TENANTS:
                del self._tenants[next(iter(self._tenants))]
            self._tenants[salt] = self._last_tenant = self._last_tenant % (2**31 - 1) + 1
        return self._tenants.get(salt, 0)
