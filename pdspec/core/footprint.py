"""The memory that a worker's networks take on one rank. runner/footprint.py works it out."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Footprint:
    """A lower bound: it leaves out biases, and the parts of a draft head that only its tensors tell of."""

    weight_bytes: int
    token_bytes: int  # of KV
    context_length: int
    reserve_bytes: int = 0  # of the pool beyond its tokens, for a hybrid model's recurrent states
