"""The cache of a layer that attends to every earlier token."""

from collections.abc import Callable
from dataclasses import dataclass

from pdspec.cache.kind import CacheKind


@dataclass(frozen=True)
class FullAttention(CacheKind):
    @property
    def name(self) -> str:
        return "full"

    def first_live_token(self, position: int) -> int:
        return 0

    def usable_prefix(self, matched: int, is_cached: Callable[[int], bool], page_size: int) -> int:
        """Searches from the start, so that no page after the first miss is hashed."""
        return next((page for page in range(matched) if not is_cached(page)), matched)
