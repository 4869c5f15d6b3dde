"""What the scheduler asks of one step, and what the step answers. A running request is known by its seat.

A step may hold hundreds of requests, so both are arrays. `Work` and `Outcome` are one request's part of them, for
plans that are written by hand.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdspec._drafts import Forest
from pdspec.core.request import Sampling, Score

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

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
    tokens: Sequence[int] | Ints
    computed: int
    sampling: Sampling
    prompt_len: int = 0
    absorbed: int = 0  # how many tokens have their draft KV too


@dataclass(frozen=True, slots=True)
class PageGrant:
    """`pages` go into a seat's page table from index `first`. The sink page takes an earlier grant back."""

    seat: int
    first: int
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class Echo:
    """Prompt tokens to score, each from the row before it."""

    entry: int  # the request's place in the step
    first_row: int  # among that request's rows
    tokens: Sequence[int]


class Entries(NamedTuple):
    """The requests of a step, each field [requests]. Those that draft come first.

    A request's rows are some known tokens, or one known token and the first `guesses` of its tree. One that has just
    been handed over has no rows, and only grows its first tree.
    """

    seats: Ints
    known: Ints
    guesses: Ints
    samples: Ints  # 0 for a prompt chunk that is not the last
    absorbs: Ints  # whether the draft model reads the new tokens; it must, to draft
    masked: Ints  # whether a grammar's masks will come for it, halfway through the step
    drafts: Ints  # the guesses in the tree that the draft model grows for it afterwards
    lag: Ints  # at most how many earlier tokens the draft model has to read first
    options: Ints  # whether it has a bias, a penalty, a mask or logprobs
    logprobs: Ints  # as in Sampling


@dataclass(frozen=True, slots=True)
class Work:
    """One request of `Entries`."""

    seat: int
    known: int
    guesses: int = 0
    samples: bool = True
    drafts: int = 0
    tree: Tree | None = None  # replaces the tree that the seat has on the device
    absorbs: bool = True
    lag: int = 0
    penalised: bool = False
    logprobs: int = -1
    masked: bool = False

    def fields(self) -> tuple[int, ...]:
        options = self.penalised or self.masked or self.logprobs >= 0
        rows = self.seat, self.known, self.guesses, self.samples
        return *rows, self.absorbs, self.masked, self.drafts, self.lag, options, self.logprobs


class Phase(enum.StrEnum):
    PROMPT = enum.auto()  # some of the work is prompt rows
    DECODE = enum.auto()
    RESUME = enum.auto()  # first trees, and no target pass


@dataclass(slots=True)
class Plan:
    table: Ints  # [the fields of Entries, requests]
    seatings: Sequence[Seating] = ()
    grants: Sequence[PageGrant] = ()
    phase: Phase = Phase.PROMPT
    depth: int = 0  # of the trees to grow
    echoes: Sequence[Echo] = ()
    nodes: Ints | None = None  # of trees that were made on the host, as Seats.plant takes them
    work: Entries = field(init=False, repr=False, compare=False)  # views of `table`

    def __post_init__(self) -> None:
        self.work = Entries(*self.table)

    @classmethod
    def of(
        cls,
        seatings: Sequence[Seating] = (),
        grants: Sequence[PageGrant] = (),
        work: Sequence[Work] = (),
        phase: Phase = Phase.PROMPT,
        depth: int = 0,
    ) -> "Plan":
        by_request = np.array([each.fields() for each in work], np.int64).reshape(-1, len(Entries._fields))
        plan = cls(by_request.T.copy(), seatings, grants, phase, depth)
        if trees := {each.seat: each.tree for each in work if each.tree}:
            forest = Forest(1 + max(each.seat for each in work))
            for seat, tree in trees.items():
                forest.set(seat, tree.tokens, tree.parents, tree.chances or [0.0] * len(tree.tokens))
            plan.nodes = forest.nodes(plan.work.seats, plan.work.guesses)
        return plan


@dataclass(frozen=True, slots=True)
class Masks:
    """The grammar masks of a step that has begun. A mask has a bit for each token that may follow a node."""

    entries: Ints  # each request's place in the step
    nodes: Ints  # how many of its nodes have a mask. Later guesses are not verified; with 0, it sits out the step
    bits: bytes  # all the masks, end to end


@dataclass(frozen=True, slots=True)
class Outcome:
    """One request of `Outcomes`."""

    tokens: Sequence[int]
    tree: Tree
    scores: Sequence[Score] = ()
    echoed: Sequence[Score] = ()


@dataclass(frozen=True, slots=True)
class Outcomes:
    """What a step gave each of its requests."""

    counts: Ints  # [requests]: how many of `tokens` hold
    tokens: Ints  # [requests, width]: the accepted guesses, then the target's own next token
    tree_sizes: Ints  # [requests]: this and the next three are the draft model's next trees
    tree_tokens: Ints  # [requests, guesses]
    tree_parents: Ints
    tree_chances: Floats
    scores: Mapping[int, Sequence[Score]]  # by entry, one for each token, where logprobs were asked for
    echoed: Mapping[int, Sequence[Score]]

    def __getitem__(self, entry: int) -> Outcome:
        columns = self.tree_tokens, self.tree_parents, self.tree_chances
        size = self.tree_sizes[entry]
        tree = Tree(*(column[entry, :size].tolist() for column in columns)) if size else Tree()
        tokens = self.tokens[entry, : self.counts[entry]].tolist()
        return Outcome(tokens, tree, self.scores.get(entry, ()), self.echoed.get(entry, ()))

    def __iter__(self) -> Iterator[Outcome]:
        return (self[entry] for entry in range(len(self.counts)))
