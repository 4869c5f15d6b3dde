"""What the scheduler asks of one step, and what the step answers. A running request is known by its seat."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from pdspec.core.request import Sampling, Score

SINK_PAGE = 0  # never allocated: padding rows write here
BROKEN = -1  # stands for a token whose logits were not finite


@dataclass(frozen=True, slots=True)
class Tree:
    """Guesses at what follows a request's last token, likeliest first and parents first: any prefix is a tree too.

    Node 0 is that last token, the root, and node i + 1 is guess i.
    """

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # node numbers
    chances: Sequence[float] = ()  # that the whole path to the guess is accepted


@dataclass(frozen=True, slots=True)
class Seating:
    """A request takes a seat, with KV already there for its first `computed` tokens."""

    seat: int
    tokens: Sequence[int]
    computed: int
    sampling: Sampling
    prompt_len: int = 0
    absorbed: int = 0  # how many tokens have their draft KV too


@dataclass(frozen=True, slots=True)
class PageGrant:
    """`pages` extend a seat's page table from index `first`."""

    seat: int
    first: int
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class Work:
    """One request's rows in a step: some known tokens, or one known token and the first `guesses` of its tree.

    A request that has just been handed over has no rows, and only grows its first tree.
    """

    seat: int
    known: int
    guesses: int = 0
    samples: bool = True  # false for a prompt chunk that is not the last
    drafts: int = 0  # the guesses in the tree that the draft model grows for it afterwards
    tree: Tree | None = None  # replaces the tree that the seat has on the device
    absorbs: bool = True  # whether the draft model reads the new tokens; it must, to draft
    lag: int = 0  # at most how many earlier tokens it has to read first
    penalised: bool = False
    logprobs: int = -1  # as in Sampling
    masks: bytes = b""  # for the root and each guess, a bit for each token that may follow it
    echo: Sequence[int] = ()  # prompt tokens to score, each from the row before it
    echo_row: int = 0  # the first such row


class Phase(enum.StrEnum):
    PROMPT = enum.auto()  # some of the work is prompt rows
    DECODE = enum.auto()
    RESUME = enum.auto()  # first trees, and no target pass


@dataclass(frozen=True, slots=True)
class Plan:
    seatings: Sequence[Seating] = ()
    grants: Sequence[PageGrant] = ()
    work: Sequence[Work] = ()  # those that draft come first
    phase: Phase = Phase.PROMPT
    depth: int = 0  # of the trees to grow


@dataclass(frozen=True, slots=True)
class Outcome:
    tokens: Sequence[int]  # the accepted guesses, then the target's own next token
    tree: Tree  # the draft model's next guesses
    scores: Sequence[Score] = ()  # one for each token, if logprobs were asked for
    echoed: Sequence[Score] = ()
