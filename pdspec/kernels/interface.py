"""What a set of kernels provides."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch
from torch import Tensor

from pdspec.device.batch import (
    Accepted,
    Candidates,
    ForwardBatch,
    LogitsProcessors,
    SamplingTensors,
    ScheduledBatch,
    Trees,
)
from pdspec.distributed.group import Group
from pdspec.kernels.delta_net import DeltaWeights, StateCache
from pdspec.kernels.experts import Experts, ExpertWeights, Router, Routes, SharedExpert
from pdspec.kernels.matrix import Gate, Matrix
from pdspec.kernels.quantized import Form, Quantized, Weight

if TYPE_CHECKING:
    from pdspec.device.request_states import RequestStates
    from pdspec.kernels.indexing import Indexing


@dataclass(frozen=True)
class KvCache:
    """One network's part of the pool.

    Its two planes are keys and values. Latent attention has one head and one plane: each token's latent vector, and
    then its RoPE key.
    """

    data: Tensor  # [pages, heads, layers, planes, page_size, head_dim]; only the pages are strided
    page_table: Tensor  # int32 [requests, pages]

    @property
    def page_size(self) -> int:
        return self.data.shape[4]

    def layer(self, index: int) -> Tensor:
        return self.data[:, :, index]


@dataclass(frozen=True)
class Rotary:
    """What happens to queries, keys and values between their projection and attention."""

    table: Tensor  # float32 [positions, rotated]: cosines, then sines. A head's values past `rotated` stay as they are
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0
    key_scale: float = 1.0  # the pages hold keys and values divided by these
    value_scale: float = 1.0
    # Latent attention's: whether a pair is two neighbours, and not a value from each half. Results are in halves.
    interleaved: bool = False


@dataclass(frozen=True)
class LatentUp:
    """Latent attention's up projections for this rank's heads, in the layout of the kernel set that packed them.

    A head's query and key are `nope_dim` values without a position, and then those that RoPE rotates.
    """

    heads: int
    latent_dim: int
    nope_dim: int
    value_dim: int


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

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), in place."""

    def rope_and_store(self, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        """Writes the tokens' rotated keys and their values to their slots, and returns any rotated queries."""

    def attention(
        self,
        q: Tensor,
        batch: ForwardBatch,
        kv: KvCache,
        layer: int,
        window: int = 0,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """With a `window`, a token attends only to that many of the latest keys that it sees.

        No slot before the earliest window of a request's tokens has any effect, so its page may be the padding page.
        Scores are multiplied by `scale`, which is head_dim ** -0.5 by default.
        `sinks` is float32 [heads]: one more score for each query, of a key whose value is zero.
        Between a forward pass's layers, only the slots and masks of `batch` may differ.
        """

    def pack_latent(self, keys_up: Tensor, values_up: Tensor) -> LatentUp:
        """They are [heads, nope_dim, latent_dim] and [heads, value_dim, latent_dim]."""

    def store_latent(self, compressed: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> None:
        """Writes each token's latent vector, normalised by `rotary.k_norm`, and its rotated RoPE key to its slot.

        `compressed` has the two side by side. The pages hold both divided by `rotary.key_scale`.
        """

    def latent_attention(
        self, q: Tensor, batch: ForwardBatch, rotary: Rotary, up: LatentUp, kv: KvCache, layer: int, scale: float
    ) -> Tensor:
        """From queries that are not yet rotated to [tokens, heads * value_dim]. See reference/latent.py."""

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, batch: ForwardBatch, weights: DeltaWeights, cache: StateCache, layer: int
    ) -> Tensor:
        """A gated delta net with its gated norm: [tokens, value_heads * value_dim]. See reference/delta_net.py.

        For each key head in turn, `qkvz` has DeltaNetConfig.projected values, and `ba` its group's b and then their a.
        `layer` counts only delta nets. A state takes its request's scheduled tokens. But a tree, its root included,
        only reads the state, and leaves its inputs for `commit_states`.
        """

    def commit_states(
        self, cache: StateCache, weights: DeltaWeights, batch: ScheduledBatch, accepted: Accepted, roots: Tensor
    ) -> None:
        """Each state that a tree has read takes the accepted path. `weights` is a stack, and `roots` are positions."""

    def pack_experts(self, weights: Iterable[ExpertWeights], held: range, gate: Gate) -> Experts:
        """`weights` has one for each number in `held`. They are read one at a time."""

    def route(self, x: Tensor, router: Router, slots: Tensor, page_size: int) -> Routes:
        """The router's logits are float32. A token counts in its loads unless its slot is in the padding page.

        A token gets `top_k` different experts, even if its logits are not finite.
        """

    def experts(self, x: Tensor, routes: Routes, experts: Experts, shared: SharedExpert | None = None) -> Tensor:
        """The weighted sum of those of each token's experts that are held, by rising number, and then `shared`."""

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


def require_activations(x: Tensor, batch: ForwardBatch | None = None) -> None:
    """For kernels that take addresses, and would read past the end of another shape."""
    if x.ndim != 2:
        raise ValueError(f"a kernel takes activations of shape [tokens, features], not {list(x.shape)}")
    if batch is not None and x.shape[0] != batch.positions.shape[0]:
        raise ValueError(f"activations of {x.shape[0]} tokens do not match a batch of {batch.positions.shape[0]}")
