"""What a set of kernels provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar, get_args

import torch
from torch import Tensor

from pdspec.device.batch import Accepted, Candidates, ForwardBatch, LogitsProcessors, SamplingTensors, Trees
from pdspec.distributed.group import Group
from pdspec.kernels.quantized import Form, Quantized, Weight

if TYPE_CHECKING:
    from pdspec.device.request_states import RequestStates
    from pdspec.kernels.indexing import Indexing

Gate = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class KvCache:
    """One network's part of the pool."""

    data: Tensor  # [pages, heads, layers, 2, page_size, head_dim]; only the pages are strided
    page_table: Tensor  # int32 [requests, pages]

    def layer(self, index: int) -> Tensor:
        return self.data[:, :, index]


@dataclass(frozen=True)
class Rotary:
    """What happens to queries, keys and values between their projection and attention."""

    table: Tensor  # float32 [positions, head_dim]: cosines, then sines
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0
    key_scale: float = 1.0  # the pages hold keys and values divided by these
    value_scale: float = 1.0


@dataclass(frozen=True)
class Matrix:
    """A weight [outputs, inputs], in the layout of the kernel set that packed it.

    A gated one holds two, and multiplying by it gives act(x @ gate.T) * (x @ up.T), where `gate` names act.
    """

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    gate: Gate | None


Forward = TypeVar("Forward", bound=Callable[..., tuple[Tensor, ...]])


class Kernels(Protocol):
    """Activations are [tokens, features], with any strides. An operation in place on a view writes through it."""

    name: str
    device: torch.device
    group: Group

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type of the activations between weights of type `dtype`."""

    def activation_format(self, form: Form, dtype: torch.dtype) -> str:
        """What activations are rounded to for a product with `form`, as Form.activations names it."""

    def quantize(self, weight: Tensor, form: Form) -> Quantized:
        """The same bits from every kernel set. See reference/search.py."""

    def pack(self, weight: Weight, bias: Tensor | None = None, gate: Gate | None = None) -> Matrix:
        """With a `gate`, the first half of the rows is the gate and the second half the up projection."""

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """The rows of `table`. Those of a reordered one are in its stored order."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        """The norm of `x`, after adding `add` to it in place. `weight` is float32."""

    def join(self, *parts: Tensor) -> Tensor:
        """A new tensor with the parts side by side."""

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        """In place."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """In place."""

    def rope_and_store(self, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        """Writes the tokens' rotated keys and their values to their slots, and returns their rotated queries."""

    def attention(
        self,
        q: Tensor,
        batch: ForwardBatch,
        kv: KvCache,
        layer: int,
        window: int = 0,
        scale: float | None = None,
    ) -> Tensor:
        """With a `window`, a token attends only to that many of the latest keys that it sees.

        No slot before the earliest window of a request's tokens has any effect, so its page may be the padding page.
        Scores are multiplied by `scale`, which is head_dim ** -0.5 by default.
        Between a forward pass's layers, only the slots of `batch` may differ.
        """

    def adjust(self, logits: Tensor, processors: LogitsProcessors) -> Tensor:
        """New logits, after each row's bias, penalties and mask. They are float32, as bfloat16 loses a small bias."""

    def gather_logprobs(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        """float32 [rows, 1 + 2 * MAX_TOP_LOGPROBS]: each token's logprob, the best logprobs, and their tokens.

        `wanted` is float32 [rows, 2]: how many of the best are meaningful, and the temperature that divides the logits.
        Nothing of a row is meaningful where that number is -1.
        """

    def sample(self, logits: Tensor, sampling_params: SamplingTensors) -> Tensor:
        """One token for each row. See reference/sampler.py."""

    def topk(
        self, logits: Tensor, sampling_params: SamplingTensors, count: int, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The `count` best tokens of each row under the sampler's noise, and their logprobs; both [rows, count].

        For a reduced vocabulary, int32 `ids` gives the target's token for each column.
        """

    def top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's `count` best scores and their columns, best first. Ties go to the lower column."""

    def build_trees(self, candidates: Candidates, num_draft_tokens: int, depth: int) -> tuple[Trees, Tensor]:
        """The tree of each request's best candidates, none deeper than `depth`.

        Also their acceptance probabilities, [requests, num_draft_tokens].
        """

    def accept(self, trees: Trees, num_draft_tokens: Tensor, samples: Tensor) -> Accepted:
        """The path that matches the target's `samples`, [requests, nodes]. See reference/trees.py."""

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        """Copies slots, [requests, depth], in every layer. No slot is a source after it has been a destination."""

    def indexing(self, states: "RequestStates") -> "Indexing":
        """A step's index arithmetic on `states`."""

    def record(self, forward: Forward) -> Forward:
        """The same function, perhaps faster. Its results are valid only until its next call.

        Each argument and result of `forward(batch, *tensors)` has one row for each token. It may use any PyTorch
        operation, but gains only if it computes with this set's operations alone. A recording runs its Python once,
        so that must not keep state of its own from call to call.
        """


def require_gate(gate: Gate | None) -> None:
    if gate is not None and gate not in get_args(Gate):
        raise ValueError(f"no kernel has the gate {gate!r}; they have {' and '.join(get_args(Gate))}")


def require_activations(x: Tensor, batch: ForwardBatch | None = None) -> None:
    """For kernels that take addresses, and would read past the end of another shape."""
    if x.ndim != 2:
        raise ValueError(f"a kernel takes activations of shape [tokens, features], not {list(x.shape)}")
    if batch is not None and x.shape[0] != batch.positions.shape[0]:
        raise ValueError(f"activations of {x.shape[0]} tokens do not match a batch of {batch.positions.shape[0]}")
