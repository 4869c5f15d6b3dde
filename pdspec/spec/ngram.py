"""Draft tokens from every prompt and response that this worker has seen. The trie is in csrc/ngram."""

from collections.abc import Sequence

import numpy as np

from pdspec._drafts import Forest, Ngrams, Search
from pdspec.core.config import NgramConfig
from pdspec.core.step import Ints

_MAX_TENANTS = 65536  # beyond this the oldest salt starts afresh
_MAX_TENANT_ID = 2**31 - 1
_LONG_PROMPT = 2048  # tokens. Shorter prompts, and responses, are learnt first
_SLICES_AT_ONCE = 32  # about a thousand tokens, or a few milliseconds


class NgramDrafter:
    """Learning happens in the background, and no call waits for it."""

    def __init__(
        self, config: NgramConfig, max_requests: int, in_order: bool = False, image_placeholder: int | None = None
    ) -> None:
        """With `in_order`, text is learnt in the order given, so the trie does not depend on timing.

        It never learns the `image_placeholder`, and so never proposes it.
        """
        self._placeholder = image_placeholder
        self._config = config
        self._ngrams = Ngrams(config.capacity, config.depth, max_requests)
        self._in_order = in_order
        self._tenants: dict[str, int] = {}  # by cache salt
        self._last_tenant = 0

    def add_request(self, req_index: int, tokens: Sequence[int], salt: str = "") -> None:
        if self._placeholder is not None:
            tokens = [token for token in tokens if token != self._placeholder]
        urgent = not self._in_order and len(tokens) <= _LONG_PROMPT
        self._ngrams.open(req_index, tokens, self._tenant(salt), urgent)

    def extend(self, req_indices: Ints, tokens: Ints, counts: Ints) -> None:
        """Each request has gained the first `counts` of its `tokens`, which are [requests, any]."""
        if self._placeholder is not None:  # should the target sample one
            tokens = np.where(tokens == self._placeholder, 0, tokens)
        self._ngrams.extend(req_indices, tokens, counts, not self._in_order)

    def catch_up(self) -> bool:
        """Learns a little on this thread. Says whether the trie now has all that it was given."""
        return self._ngrams.catch_up(_SLICES_AT_ONCE)

    def propose(self, req_indices: Ints, batch_size: int) -> Forest:
        return self._ngrams.propose(req_indices, self._search(batch_size))

    def propose_ahead(self, req_indices: Ints, batch_size: int, pending: Forest, num_draft_tokens: Ints) -> Forest:
        """For requests with a pending step, which verifies the first `num_draft_tokens` of `pending`.

        The new trees follow the tokens that this step is likeliest to commit.
        """
        return self._ngrams.propose(req_indices, self._search(batch_size), pending, num_draft_tokens)

    def reset(self) -> None:
        self._ngrams.reset()

    def _search(self, batch_size: int) -> Search:
        config = self._config
        return Search(
            min_window=config.min_window_by_batch.get(batch_size, config.min_window),
            max_window=config.max_window,
            min_breadth=config.min_breadth,
            max_breadth=config.max_breadth,
            breadth_first=config.match_type == "BFS",
            num_draft_tokens=config.nodes_by_batch.get(batch_size, config.nodes) - 1,
        )

    def _tenant(self, salt: str) -> int:
        """The number under which the trie keeps a salt's text; 0 for no salt."""
        if not salt:
            return 0
        if salt not in self._tenants:
            if len(self._tenants) == _MAX_TENANTS:
                oldest = next(iter(self._tenants))
                del self._tenants[oldest]
            self._last_tenant = self._last_tenant % _MAX_TENANT_ID + 1
            self._tenants[salt] = self._last_tenant
        return self._tenants[salt]
