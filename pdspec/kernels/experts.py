"""What the kernels of an expert layer take and give."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pdspec.core.moe_config import Routing
from pdspec.kernels.matrix import Gate, Matrix
from pdspec.kernels.quantized import Weight


@dataclass(frozen=True)
class Router:
    matrix: Matrix  # [experts, hidden_size], never quantised; it may have a bias
    routing: Routing
    correction: Tensor | None  # float32 [experts], with sigmoid scoring: it sways the choice, and not the weights
    loads: Tensor  # int64 [experts]: how many tokens each has been given so far


class Routes(NamedTuple):
    """Each token's experts, by rising number: [tokens, top_k]."""

    experts: Tensor  # int32
    weights: Tensor  # float32


class ExpertWeights(NamedTuple):
    """One rank's part of one expert, on its way to the kernels.

    A layer's experts have the same forms. Reordered ones each have an order of their own, and may differ in how many
    columns they store.
    """

    gate_up: Weight  # [2 * intermediate, hidden_size]: the gate, then the up projection
    down: Weight  # [hidden_size, intermediate]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True)
class Experts:
    """The experts of one layer that a rank holds. Each kernel set's subclass has them in its own layout."""

    held: range  # their numbers
    hidden_size: int
    gate: Gate


class SharedExpert(NamedTuple):
    """The result of the expert that every token takes."""

    output: Tensor  # [tokens, hidden_size]
    gate: Tensor | None = None  # [tokens, 1]: its sigmoid weighs the output
