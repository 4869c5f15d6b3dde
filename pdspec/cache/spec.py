"""What a layer keeps between steps. A model lists one spec for each layer, before any weight is read."""

from dataclasses import dataclass

from pdspec.cache.full import FullAttention
from pdspec.cache.kind import CacheKind
from pdspec.cache.window import SlidingWindow


@dataclass(frozen=True, slots=True)
class Paged:
    """Keys and values for each token, in pages."""

    kv_heads: int  # over all ranks
    head_dim: int
    window: int = 0  # a token attends to this many of the latest keys, its own included; 0 means all

    @property
    def kind(self) -> CacheKind:
        if self.window:
            return SlidingWindow(self.window)
        return FullAttention()


CacheSpec = Paged
