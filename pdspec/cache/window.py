"""The cache of a layer that attends only to the latest tokens."""

from dataclasses import dataclass

from pdspec.cache.kind import CacheKind


@dataclass(frozen=True)
class SlidingWindow(CacheKind):
    window: int  # counts the token itself

    @property
    def name(self) -> str:
        return f"window {self.window}"

    def first_live_token(self, position: int) -> int:
        return max(position + 1 - self.window, 0)
