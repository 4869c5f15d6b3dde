"""What a layer keeps between steps. A model lists one spec for each layer, before any weight is read."""

from dataclasses import dataclass
from typing import ClassVar

from pdspec.cache.full import FullAttention
from pdspec.cache.kind import CacheKind
from pdspec.cache.window import SlidingWindow


@dataclass(frozen=True, slots=True)
class Paged:
    """Keys and values for each token, in pages."""

    kv_heads: int  # over all ranks
    head_dim: int
    window: int = 0  # a token attends to this many of the latest keys, its own included; 0 means all
    planes: ClassVar[int] = 2

    @property
    def kind(self) -> CacheKind:
        if self.window:
            return SlidingWindow(self.window)
        return FullAttention()


@dataclass(frozen=True, slots=True)
class Latent:
    """Latent attention's one vector for each token, in pages. Every rank has all of it."""

    head_dim: int  # the latent vector and the RoPE key
    kv_heads: ClassVar[int] = 1
    planes: ClassVar[int] = 1

    @property
    def kind(self) -> CacheKind:
        return FullAttention()


@dataclass(frozen=True, slots=True)
class Recurrent:
    """A delta net's state, of one size whatever the request's length. See core/state_layout.py."""


KvSpec = Paged | Latent
CacheSpec = KvSpec | Recurrent
