"""What a kind of cache does under speculation, the prefix cache and the split.

The scheduler and the engine ask these questions, and never which kind they have. Nothing here
imports torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from pdspec.kernels.interface import Kernels, KvCache


class CacheKind(ABC):
    """Layers of equal kinds may share a page table, so a kind is a frozen dataclass.

    A kind that keeps keys and values for each token need only say which tokens are still read. The
    other answers follow from that. Pages are counted from the start of the request.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """Two workers exchange pages only if their kinds have the same names."""

    @abstractmethod
    def first_live_token(self, position: int) -> int:
        """The earliest token that the one at `position`, or any later one, attends to."""

    def first_live_page(self, boundary: int, page_size: int) -> int:
        """The earliest page that a request needs to go on from the start of page `boundary`."""
        return self.first_live_token(boundary * page_size) // page_size

    def usable_prefix(self, matched: int, is_cached: Callable[[int], bool], page_size: int) -> int:
        """The longest prefix, of at most `matched` pages, from which a request can go on."""
        usable = matched
        page = matched - 1
        while page >= self.first_live_page(usable, page_size):
            if not is_cached(page):
                usable = page
            page -= 1
        return usable

    def regions(self, num_tokens: int, page_size: int) -> range:
        """The pages of a prompt that move to the decode worker."""
        first = self.first_live_page(last_boundary(num_tokens, page_size), page_size)
        return range(first, -(-num_tokens // page_size))

    def commit(self, kernels: "Kernels", kv: "KvCache", sources: "Tensor", destinations: "Tensor") -> None:
        """Keeps the accepted path of each request's tree. Both tensors are slots, [requests, depth]."""
        kernels.copy_slots(kv, sources, destinations)


def last_boundary(computed: int, page_size: int) -> int:
    """The page of the last computed token.

    A request keeps what it would need to go on from the start of this page, and not only from its
    last token. Another request with the same prompt resumes there, as it needs that token's logits.
    """
    return (computed - 1) // page_size
