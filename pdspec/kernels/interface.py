"""What a set of kernels provides, and the tensors that its operations share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from pdspec.distributed.group import Group

if TYPE_CHECKING:
    from pdspec.device.request_states import Seats
    from pdspec.kernels.indexing import Indexing


class Batch(NamedTuple):
    """int64 [requests]; see core.plan.Work. A request's root is its last known row."""

    seats: Tensor
    known: Tensor
    guesses: Tensor
    samples: Tensor
    absorbs: Tensor
    masked: Tensor


class Rows(NamedTuple):
    """The rows of one forward pass; each tensor is int64 [rows]. A request's rows are neighbours.

    A row sees every slot of its seat below `prefix`, and slot `prefix + b` where bit b of `mask` is set. That one rule
    serves prompts, plain decoding, trees and draft expansion.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where the row's KV goes: page * page_size + offset
    seats: Tensor
    prefixes: Tensor
    masks: Tensor
    runs: int = 0  # at most how many runs of one seat there are; 0 if unknown

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:-1]


class Trees(NamedTuple):
    """int64 [requests, nodes]. Node 0 is the root, and parents come before their children."""

    tokens: Tensor
    parents: Tensor
    depths: Tensor
    masks: Tensor  # bit b is set where node b is the node itself or an ancestor


class Candidates(NamedTuple):
    """Guesses that might go into a tree: [requests, candidates], numbered from 1, parents first; 0 is the root."""

    tokens: Tensor
    scores: Tensor  # the log of the whole path's chance, so no child scores above its parent
    parents: Tensor


class Accepted(NamedTuple):
    path: Tensor  # [requests, nodes]: the node at each depth up to `depth`, and any node beyond
    depth: Tensor  # [requests]: how many guesses were accepted


class Draws(NamedTuple):
    """How to sample each row of logits."""

    settings: Tensor  # float32 [rows, 4]: temperature, top-k, top-p, min-p
    seeds: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows], of the token being drawn


class Rules(NamedTuple):
    """What changes each row of logits before it is sampled. The first three are int64 [rows]; the rest, by seat."""

    seats: Tensor
    nodes: Tensor  # the row's node in its seat's tree. The guesses on the path to it count as part of the answer
    masked: Tensor
    penalties: Tensor  # float32 [seats, 4]: whether there are any, or a bias; repetition; frequency; presence
    biases: Tensor  # float32 [seats, vocabulary]
    counts: Tensor  # int32 [seats, vocabulary]: twice the times in the answer, plus one if in the prompt
    masks: Tensor  # int32 [seats, nodes, words]: a bit for each token that is allowed
    tree_tokens: Tensor  # int64 [seats, nodes], like the next
    tree_masks: Tensor


@dataclass(frozen=True)
class KvCache:
    """One network's part of the pool."""

    data: Tensor  # [pages, heads, layers, 2, page_size, head_dim]; only the pages are strided
    page_table: Tensor  # int32 [seats, pages]

    def layer(self, index: int) -> Tensor:
        return self.data[:, :, index]


@dataclass(frozen=True)
class Rotary:
    """What happens to queries and keys between their projection and attention."""

    table: Tensor  # float32 [positions, head_dim]: cosines, then sines
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class Matrix:
    """A weight [outputs, inputs], in the layout of the kernel set that packed it.

    A gated one holds two, and multiplying by it gives silu(x @ gate.T) * (x @ up.T).
    """

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    gated: bool


Forward = TypeVar("Forward", bound=Callable[..., tuple[Tensor, ...]])


class Kernels(Protocol):
    name: str
    device: torch.device
    group: Group

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the activations between weights of type `dtype`."""

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        """Where `gated`, the first half of the rows is the gate and the second half the up projection."""

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """The norm of `x`, after adding `add` to it in place. `weight` is float32."""

    def join(self, *parts: Tensor) -> Tensor:
        """A new tensor with the parts side by side."""

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        """In place."""

    def rope_and_store(self, qkv: Tensor, rows: Rows, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        """Writes the rows' rotated keys and their values to their slots, and returns their rotated queries."""

    def attention(self, q: Tensor, rows: Rows, kv: KvCache, layer: int, window: int = 0) -> Tensor:
        """With a `window`, a row attends only to that many of the latest keys that it sees.

        `rows` must not change between a forward pass's layers.
        """

    def adjust(self, logits: Tensor, rules: Rules) -> Tensor:
        """New logits, after each row's bias, penalties and mask. They are float32, as bfloat16 loses a small bias."""

    def score(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        """float32 [rows, 1 + 2 * MOST_ALTERNATIVES]: each token's logprob, the best logprobs, and their tokens.

        Only a row's `wanted` best are meaningful, and nothing of it where that is -1.
        """

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One token for each row. See reference/sampler.py."""

    def rank(self, logits: Tensor, draws: Draws, count: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The `count` best tokens of each row under the sampler's noise, and their log-softmax; both [rows, count].

        For a reduced vocabulary, int32 `ids` gives the target's token for each column.
        """

    def top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's `count` best scores and their columns, best first. Ties go to the lower column."""

    def build_trees(self, candidates: Candidates, guesses: int, depth: int) -> tuple[Trees, Tensor]:
        """The tree of each request's best `guesses` candidates, none deeper than `depth`, and their chances."""

    def accept(self, trees: Trees, guesses: Tensor, samples: Tensor) -> Accepted:
        """The path that the target's `samples`, [requests, nodes], agree with. See reference/trees.py."""

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        """Copies slots, [requests, depth], in every layer. No slot is a source after it has been a destination."""

    def indexing(self, seats: "Seats") -> "Indexing":
        """A step's index arithmetic on `seats`."""

    def record(self, forward: Forward) -> Forward:
        """The same function, perhaps faster. Its results are valid only until its next call.

        `forward(rows, *tensors)` must compute with this set's operations alone, and each of its arguments and results
        must have one entry for each row.
        """
