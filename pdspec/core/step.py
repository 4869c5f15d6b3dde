"""What the scheduler asks of one step, and what the step gives back.

A step may hold hundreds of requests, so both are arrays. `SchedulerEntry` and `RequestOutput` are
one request's part of them, for steps that are written by hand.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdspec._drafts import Forest
from pdspec.core.images import Image
from pdspec.core.request import Logprob, Sampling

if TYPE_CHECKING:
    from torch import Tensor

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

PADDING_PAGE = 0  # never allocated: padding tokens write here
BROKEN = -1  # stands for a token whose logits were not finite


@dataclass(frozen=True, slots=True)
class Tree:
    """Draft tokens, likeliest first and parents first, so that any prefix is a tree too.

    Node 0, the root, is the request's last token. Node i + 1 is draft token i.
    """

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # node numbers
    accept_probs: Sequence[float] = ()  # of the path from the root to each draft token


@dataclass(frozen=True, slots=True)
class NewRequest:
    """A request takes an index, with KV already there for its first `computed` tokens."""

    req_index: int
    tokens: Sequence[int] | Ints
    computed: int
    sampling: Sampling
    prompt_len: int = 0
    draft_computed: int = 0  # how many tokens have their draft KV too
    images: Sequence[Image] = ()


@dataclass(frozen=True, slots=True)
class PageGrant:
    """`pages` go into a request's list of pages from index `first`.

    The list has an id from each page table for each page of tokens, and a grant gives all of those
    or none. The padding page takes an earlier grant back.
    """

    req_index: int
    first: int
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class StateGrant:
    """A request's recurrent state is in `pages`. Unless it is new or comes from a snapshot, it is there already."""

    req_index: int
    pages: Sequence[int]
    snapshot: Sequence[int] = ()  # the pages to copy it from
    is_new: bool = False  # whether it starts as zeros


@dataclass(frozen=True, slots=True)
class SnapshotGrant:
    """When the request's state has taken `position` tokens, it is copied to `pages`. With 0, it never is."""

    req_index: int
    position: int
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class Echo:
    """Prompt tokens whose logprobs are wanted, each from the logits of the token before it."""

    entry: int  # the request's place in the step
    first_index: int  # among that request's tokens in the step
    tokens: Sequence[int]


@dataclass(slots=True)
class ImageRun:
    """The placeholders of one image that a step reads."""

    entry: int  # the request's place in the step
    offsets: Ints  # among that request's tokens in the step. For a draft head, the last may be the one after them
    features: "Tensor | None" = field(default=None, init=False)  # a row for each; only rank 0 has them


class Entries(NamedTuple):
    """The requests of a step, each field [requests]. Those that draft come first.

    A request runs some scheduled tokens, or one and the first `num_draft_tokens` of its tree. One
    whose KV has just arrived runs none, and only grows its first tree.
    """

    req_indices: Ints
    num_scheduled_tokens: Ints
    num_draft_tokens: Ints
    samples: Ints  # 0 for a prompt chunk that is not the last
    draft_extends: Ints  # whether the draft model reads the new tokens; it must, to draft
    masked: Ints  # whether a grammar's masks will come for it, halfway through the step
    next_tree_size: Ints  # the draft tokens in the tree that is grown for it afterwards
    draft_backlog: Ints  # at most how many earlier tokens the draft model has to read first
    options: Ints  # whether it has a bias, a penalty, a mask or logprobs
    logprobs: Ints  # as in Sampling


@dataclass(frozen=True, slots=True)
class SchedulerEntry:
    """One request of `Entries`."""

    req_index: int
    num_scheduled_tokens: int
    num_draft_tokens: int = 0
    samples: bool = True
    next_tree_size: int = 0
    tree: Tree | None = None  # replaces the tree that the request has on the device
    draft_extends: bool = True
    draft_backlog: int = 0
    penalised: bool = False
    logprobs: int = -1
    masked: bool = False

    def fields(self) -> tuple[int, ...]:
        options = self.penalised or self.masked or self.logprobs >= 0
        return (
            self.req_index,
            self.num_scheduled_tokens,
            self.num_draft_tokens,
            self.samples,
            self.draft_extends,
            self.masked,
            self.next_tree_size,
            self.draft_backlog,
            options,
            self.logprobs,
        )


class Phase(enum.StrEnum):
    PROMPT = enum.auto()  # some of the tokens are a prompt's
    DECODE = enum.auto()
    RESUME = enum.auto()  # first trees, and no target pass


@dataclass(slots=True)
class SchedulerOutput:
    table: Ints  # [the fields of Entries, requests]
    new_requests: Sequence[NewRequest] = ()
    grants: Sequence[PageGrant] = ()
    phase: Phase = Phase.PROMPT
    depth: int = 0  # of the trees to grow
    echoes: Sequence[Echo] = ()
    nodes: Ints | None = None  # of trees that were made on the host, for RequestStates.set_trees
    states: Sequence[StateGrant] = ()
    snapshots: Sequence[SnapshotGrant] = ()
    images: Sequence[ImageRun] = ()
    entries: Entries = field(init=False, repr=False, compare=False)  # views of `table`

    def __post_init__(self) -> None:
        self.entries = Entries(*self.table)

    @classmethod
    def of(
        cls,
        new_requests: Sequence[NewRequest] = (),
        grants: Sequence[PageGrant] = (),
        entries: Sequence[SchedulerEntry] = (),
        phase: Phase = Phase.PROMPT,
        depth: int = 0,
        states: Sequence[StateGrant] = (),
    ) -> "SchedulerOutput":
        by_request = np.array([each.fields() for each in entries], np.int64).reshape(-1, len(Entries._fields))
        scheduler_output = cls(by_request.T.copy(), new_requests, grants, phase, depth, states=states)
        if trees := {each.req_index: each.tree for each in entries if each.tree}:
            forest = Forest(1 + max(each.req_index for each in entries))
            for req_index, tree in trees.items():
                accept_probs = tree.accept_probs or [0.0] * len(tree.tokens)
                forest.set(req_index, tree.tokens, tree.parents, accept_probs)
            arrays = scheduler_output.entries
            scheduler_output.nodes = forest.nodes(arrays.req_indices, arrays.num_draft_tokens)
        return scheduler_output


@dataclass(frozen=True, slots=True)
class Masks:
    """The grammar masks of a step that has begun. A mask has a bit for each token that may follow a node."""

    entries: Ints  # each request's place in the step
    nodes: Ints  # how many have a mask. Later ones are not verified; with 0, it sits out the step
    bits: bytes  # all the masks, end to end


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """One request of `StepOutput`."""

    tokens: Sequence[int]
    tree: Tree
    token_logprobs: Sequence[Logprob] = ()
    echoed: Sequence[Logprob] = ()


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What a step gave each of its requests."""

    counts: Ints  # [requests]: how many of `tokens` hold
    tokens: Ints  # [requests, nodes]: the accepted draft tokens, then the target's own next token
    tree_sizes: Ints  # [requests]: this and the next three are the draft model's next trees
    tree_tokens: Ints  # [requests, draft tokens]
    tree_parents: Ints
    tree_accept_probs: Floats
    token_logprobs: Mapping[int, Sequence[Logprob]]  # by entry, where they were asked for
    echoed: Mapping[int, Sequence[Logprob]]

    def __getitem__(self, entry: int) -> RequestOutput:
        columns = self.tree_tokens, self.tree_parents, self.tree_accept_probs
        size = self.tree_sizes[entry]
        tree = Tree()
        if size:
            tree = Tree(*(column[entry, :size].tolist() for column in columns))
        tokens = self.tokens[entry, : self.counts[entry]].tolist()
        return RequestOutput(tokens, tree, self.token_logprobs.get(entry, ()), self.echoed.get(entry, ()))

    def __iter__(self) -> Iterator[RequestOutput]:
        return (self[entry] for entry in range(len(self.counts)))
