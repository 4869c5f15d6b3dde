"""A request on one worker. Once it is admitted, the RequestTable has the counts that steps read."""

import copy
import enum
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pdspec.cache.pages import page_key, root_key
from pdspec.core.images import keys_between
from pdspec.core.messages import StatePages
from pdspec.core.request import Logprob, Request


class Route(enum.Enum):
    """How a request arrives and leaves. This is all that a worker's role changes."""

    LOCAL = enum.auto()
    OUTBOUND = enum.auto()  # leaves after its first token
    INBOUND = enum.auto()  # its KV comes from a peer; it turns LOCAL once that is settled


class Status(enum.Enum):
    """Where a request stands with the scheduler, which alone changes it.

    NEW -> WAITING -> RUNNING -> LEAVING -> REMOVED      pre-emption goes from RUNNING to WAITING
    WAITING -> RESERVED -> RUNNING                       an inbound request whose KV arrives
    RESERVED -> REVOKED -> WAITING                       one that is computed here after all
    """

    NEW = enum.auto()  # not yet queued
    WAITING = enum.auto()  # queued, with no pages
    RESERVED = enum.auto()  # has the pages that a peer's KV is read into
    REVOKED = enum.auto()  # has lost those pages, and waits for its KV transfer to end
    RUNNING = enum.auto()
    LEAVING = enum.auto()  # removed, but a pending step still uses its pages
    REMOVED = enum.auto()


_ADMITTED = (Status.RUNNING, Status.RESERVED, Status.LEAVING)
_RECEIVING = (Status.RESERVED, Status.REVOKED)


@dataclass(slots=True)
class RecurrentState:
    """What an admitted request of a hybrid model holds beside its KV. See hybrid.py."""

    pages: list[int] = field(default_factory=list)
    is_new: bool = False
    resumed: int = 0  # the position of the last snapshot that the cache had for it
    source: tuple[int, ...] = ()  # that snapshot's pages, until they have been copied
    planned: list[int] = field(default_factory=list)  # the positions of its prompt's snapshots, rising
    pending: list[StatePages] = field(default_factory=list)  # snapshots that a step or a peer is to write
    keys: list[bytes] = field(default_factory=list)  # of the snapshots that it has used or taken
    replaceable: bytes | None = None  # the one of those that its response's next will replace


@dataclass(eq=False, slots=True)
class Sequence:
    id: str
    request: Request
    route: Route = Route.LOCAL
    tokens: list[int] = field(init=False)
    stops: frozenset[int] = field(init=False)
    status: Status = Status.NEW
    finished: bool = False  # whether it has generated its last token
    req_index: int = -1  # meaningful only while it is admitted
    pages: list[int] = field(default_factory=list)  # of all its page tables; see cache/tables.py
    state: RecurrentState | None = None
    hits: int = 0  # the length, in pages, of the prefix that came from the cache
    cached_tokens: int | None = None  # found there at first admission
    granted: int = 0  # how much of `pages` the device knows; 0 until it has the request
    mapped: int = 0  # how much the device was told of, counting what was taken back since
    announced: int = 0  # the length, in pages, of the prefix that has been leased to a peer
    seniority: int | None = None  # its place in the order of first admissions
    lost_tokens: int = 0  # whose KV a pre-emption took
    echoed: list[Logprob] = field(default_factory=list)
    arrived: float = field(default_factory=time.monotonic)
    queued_seconds: float = 0.0
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.request.tokens)
        self.stops = frozenset(self.request.sampling.stop_token_ids)

    @property
    def admitted(self) -> bool:
        """Whether it has a request index and pages."""
        return self.status in _ADMITTED

    @property
    def receiving(self) -> bool:
        """Whether a KV transfer to it is under way."""
        return self.status in _RECEIVING

    @property
    def has_output(self) -> bool:
        """Whether its client has had tokens already."""
        return len(self.tokens) > self.request.prompt_len

    @property
    def first_without_logprob(self) -> int:
        """The first token whose logits the prompt's logprobs still need; past the end if none."""
        token = self.request.echo_from + len(self.echoed)
        if 0 < token < self.request.prompt_len:
            return token - 1
        return len(self.tokens)

    def for_another_thread(self) -> "Sequence":
        """A copy whose keys may be asked for while this one runs."""
        other = copy.copy(self)
        other.tokens = self.tokens.copy()
        other._keys = self._keys.copy()
        return other

    def keys(self, first: int, end: int, page_size: int, tokens_after_page: int, scope: str = "") -> Iterator[bytes]:
        """The keys of pages `first` to `end`, each of which also names `tokens_after_page` more.

        Only requests of the same salt and `scope` get the same keys.
        """
        for page in range(first, end):
            while len(self._keys) <= page:
                start = len(self._keys) * page_size
                previous = self._keys[-1] if self._keys else root_key(self.request.cache_salt, scope)
                stop = start + page_size + tokens_after_page
                images = keys_between(self.request.images, start, stop)
                self._keys.append(page_key(previous, self.tokens[start:stop], images))
            yield self._keys[page]
