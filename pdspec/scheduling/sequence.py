"""A request on one worker. Once it has a seat, the counts that every step reads are in the RequestTable."""

import enum
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pdspec.cache.pages import page_key, root_key
from pdspec.core.request import Request, Score


class Route(enum.Enum):
    """How a request arrives and leaves. This is all that a worker's role changes."""

    LOCAL = enum.auto()
    OUTBOUND = enum.auto()  # leaves after its first token
    INBOUND = enum.auto()  # its KV comes from a peer; it turns LOCAL once that is settled


@dataclass(eq=False, slots=True)
class Sequence:
    id: str
    request: Request
    route: Route = Route.LOCAL
    tokens: list[int] = field(init=False)
    stops: frozenset[int] = field(init=False)
    finished: bool = False
    seat: int = -1
    pages: list[int] = field(default_factory=list)
    hits: int = 0  # how many of the pages came from the prefix cache
    cached_tokens: int | None = None  # found there at first admission
    granted: int = 0  # how many of the pages the device knows; 0 until it is seated there
    mapped: int = 0  # how many the device was told of, counting those that were taken back since
    announced: int = 0  # how many of the pages have been leased to a peer
    seniority: int | None = None  # its place in the order of first admissions
    lost_tokens: int = 0  # whose KV a pre-emption took
    echoed: list[Score] = field(default_factory=list)
    arrived: float = field(default_factory=time.monotonic)
    queued_seconds: float = 0.0
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.request.tokens)
        self.stops = frozenset(self.request.sampling.stop_token_ids)

    @property
    def answering(self) -> bool:
        """Whether its client has had tokens already."""
        return len(self.tokens) > self.request.prompt_len

    @property
    def unscored(self) -> int:
        """The first row that must yet be computed for the prompt's logprobs; past the end if there is none."""
        token = self.request.echo_from + len(self.echoed)
        return token - 1 if 0 < token < self.request.prompt_len else len(self.tokens)

    def keys(self, first: int, end: int, page_size: int, overhang: int, scope: str = "") -> Iterator[bytes]:
        """The keys of pages `first` to `end`, where a page's KV also depends on the `overhang` tokens after it.

        Only requests of the same salt and `scope` get the same keys.
        """
        for page in range(first, end):
            while len(self._keys) <= page:
                start = len(self._keys) * page_size
                previous = self._keys[-1] if self._keys else root_key(self.request.cache_salt, scope)
                self._keys.append(page_key(previous, self.tokens[start : start + page_size + overhang]))
            yield self._keys[page]
