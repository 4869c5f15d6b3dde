"""The commands that an engine takes and the events that it gives. proto/pdspec/rpc/worker.proto mirrors them.

Each carries the `id` of one attempt at a request. The balancer makes it, and never uses it twice, so that output from
an abandoned attempt has nowhere to go.

A split request, as the balancer drives it:

    decode   Reserve  -> Reserved                            or, to skip the rest: Compute -> Tokens, Tokens, ...
    prefill  Prefill  -> Leased, ..., Tokens (the first), Leased       with Renew, for as long as the pulls take
    decode   Pull, once for each Leased -> Pulled
    prefill  EndLease -> LeaseEnded
    decode   Confirm  -> Tokens, Tokens, ...

A request names its images, and does not carry them. A worker that has to encode one gives ImageWanted, at any time, and
is answered with ImageSent.
"""

from dataclasses import dataclass

from pdspec.core.images import ImageFile
from pdspec.core.request import Logprob, Request


@dataclass(frozen=True, slots=True)
class Endpoint:
    """How to read a worker's memory. `metadata` means something only to the named transport."""

    transport: str
    host: str
    boot_id: str
    metadata: bytes


@dataclass(frozen=True, slots=True)
class StatePages:
    """A hybrid model's recurrent state after the first `position` tokens of a request."""

    position: int
    pages: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class KvTransfer:
    """A run of a prompt's finished pages. The runs come in order, and the last one brings the first token."""

    source: Endpoint
    first_page: int  # counted from the start of the prompt
    # The source's ids: for each page of tokens, one from each page table. The padding page stands
    # for one that does not move, as it lies before its table's window.
    pages: tuple[int, ...]
    first_token: int = -1
    states: tuple[StatePages, ...] = ()  # with the last run: the prompt's own, and perhaps a snapshot


@dataclass(frozen=True, slots=True)
class Generate:
    """Serve a request from start to finish."""

    id: str
    request: Request


@dataclass(frozen=True, slots=True)
class Prefill:
    """Compute the first token and, unless that ends the request, lease out its pages."""

    id: str
    request: Request


@dataclass(frozen=True, slots=True)
class Reserve:
    """Set aside pages for a prompt that another worker will compute."""

    id: str
    request: Request


@dataclass(frozen=True, slots=True)
class Compute:
    """Compute a reserved prompt here after all."""

    id: str


@dataclass(frozen=True, slots=True)
class Probe:
    """Read a peer's padding page, to show that the pair can move pages. Pulled follows."""

    id: str
    source: Endpoint


@dataclass(frozen=True, slots=True)
class Pull:
    id: str
    kv_transfer: KvTransfer


@dataclass(frozen=True, slots=True)
class Renew:
    id: str


@dataclass(frozen=True, slots=True)
class EndLease:
    id: str


@dataclass(frozen=True, slots=True)
class Confirm:
    """Start decoding. Unless the lease was `intact` throughout the pull, discard the pages and compute them afresh."""

    id: str
    intact: bool


@dataclass(frozen=True, slots=True)
class Abort:
    id: str


@dataclass(frozen=True, slots=True)
class Flush:
    """Forget the prefix cache, the images and the n-gram history."""

    id: str


@dataclass(frozen=True, slots=True)
class Preprocess:
    """Decode an image and find its size in tokens, before it is put in a prompt. Preprocessed follows."""

    id: str
    key: str
    file: ImageFile


@dataclass(frozen=True, slots=True)
class ImageSent:
    id: str
    key: str
    file: ImageFile


@dataclass(slots=True)  # each step makes one for each request, and a frozen one takes four times as long
class Tokens:
    """What one target step committed."""

    id: str
    tokens: tuple[int, ...]
    num_draft_tokens: int  # how many were verified
    cached_tokens: int
    finished: bool
    queued_seconds: float = 0.0
    token_logprobs: tuple[Logprob, ...] = ()
    echoed: tuple[Logprob, ...] = ()  # of the prompt, with the first step


@dataclass(frozen=True, slots=True)
class Reserved:
    id: str
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Leased:
    id: str
    first_page: int
    pages: tuple[int, ...]
    seconds: float  # the lease lapses this long after it was last renewed
    states: tuple[StatePages, ...] = ()


@dataclass(frozen=True, slots=True)
class Pulled:
    """Decode needs the lease no longer, whether or not the pages arrived."""

    id: str
    error: str = ""


@dataclass(frozen=True, slots=True)
class LeaseEnded:
    id: str
    intact: bool


@dataclass(frozen=True, slots=True)
class Flushed:
    id: str


@dataclass(frozen=True, slots=True)
class Preprocessed:
    id: str
    text: str  # takes the place of the one placeholder that a chat template writes
    columns: int  # as in Image


@dataclass(frozen=True, slots=True)
class ImageWanted:
    id: str
    key: str

    def answer(self, request: Request) -> ImageSent:
        """`request` has its files, as in the balancer."""
        files = {image.key: image.file for image in request.images if image.file}
        return ImageSent(self.id, self.key, files[self.key])


@dataclass(frozen=True, slots=True)
class Refused:
    """The command was not taken: because of `field`, or, where that is empty, because the queue is full."""

    id: str
    field: str
    problem: str


@dataclass(frozen=True, slots=True)
class Failed:
    """The request went wrong in a way that another worker would repeat."""

    id: str
    problem: str


@dataclass(frozen=True, slots=True)
class Status:
    """About the worker itself, so its id is empty. It opens each session, and comes again at each change."""

    id: str
    state: str  # see core.worker


_KvCommand = Reserve | Compute | Probe | Pull | Renew | EndLease | Confirm
_KvEvent = Reserved | Leased | Pulled | LeaseEnded
Command = Generate | Prefill | _KvCommand | Preprocess | ImageSent | Abort | Flush
Event = Tokens | _KvEvent | Preprocessed | ImageWanted | Flushed | Refused | Failed | Status
