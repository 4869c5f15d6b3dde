"""A request's progress on one worker."""

import enum
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pdspec.core.plan import Tree, Work
from pdspec.core.request import Request, Score
from pdspec.scheduling.pages import page_key, root_key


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
    computed: int = 0  # how many tokens have their KV
    absorbed: int = 0  # and their draft KV
    cached_tokens: int | None = None  # found in the prefix cache at first admission
    finished: bool = False
    seat: int = -1
    pages: list[int] = field(default_factory=list)
    granted: int = 0  # how many of the pages the device knows; 0 until it is seated there
    published: int = 0  # how many of the pages were offered to the prefix cache
    drafted: Tree = field(default_factory=Tree)  # the draft model's guesses, which the device has too
    proposed: Tree | None = None  # guesses made on the host, which take their place
    offered: list[float] = field(default_factory=list)  # the chances of the guesses in `tree`, as calibrated
    announced: int = 0  # how many of the pages have been leased to a peer
    echoed: list[Score] = field(default_factory=list)
    arrived: float = field(default_factory=time.monotonic)
    queued_seconds: float = 0.0
    flights: list[Work] = field(default_factory=list)  # launched, but not yet counted in the fields above
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.request.tokens)

    @property
    def tree(self) -> Tree:
        return self.proposed or self.drafted

    @property
    def promised(self) -> int:
        """The fewest tokens that its steps in flight will add."""
        return sum(work.samples for work in self.flights)

    @property
    def longest(self) -> int:
        """The most tokens that it can have once its steps in flight have landed."""
        return len(self.tokens) + sum(work.samples + work.guesses for work in self.flights)

    @property
    def uncomputed(self) -> int:
        """The known rows that no step has been given yet."""
        return len(self.tokens) + self.promised - self.computed - sum(work.known for work in self.flights)

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self.request.max_len - len(self.tokens)

    @property
    def leaving(self) -> bool:
        """Whether a step in flight is sure to be its last here."""
        return self.promised >= (1 if self.route is Route.OUTBOUND else self.room) and bool(self.flights)

    @property
    def decoding(self) -> bool:
        """Whether its one uncomputed token is a generated one, which guesses may follow."""
        return self.uncomputed == 1 and len(self.tokens) + self.promised > self.request.prompt_len

    @property
    def unscored(self) -> int:
        """The first row that must yet be computed for the prompt's logprobs; past the end if there is none."""
        token = self.request.echo_from + len(self.echoed)
        return token - 1 if 0 < token < self.request.prompt_len else len(self.tokens)

    def lag(self, lead: int) -> int:
        """At most how many tokens the draft model will be behind, once the steps in flight have run."""
        lag = self.computed + lead - self.absorbed
        for work in self.flights:
            lag = 0 if work.absorbs else lag + work.known + work.guesses
        return lag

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

    def extend(self, tokens: list[int]) -> list[int]:
        """Appends tokens up to the first that ends the request, and returns those."""
        kept = tokens[: self.room]
        stops = self.request.sampling.stop_token_ids
        stop = next((i for i, token in enumerate(kept) if token in stops), None)
        if stop is not None:
            kept = kept[: stop + 1]
        self.tokens += kept
        self.finished = stop is not None or self.room == 0
        return kept
