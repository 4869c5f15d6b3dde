"""The embedding and the LM head."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.kernels.interface import Kernels
from pdspec.kernels.matrix import Matrix
from pdspec.kernels.quantized import Form, Quantized, Weight
from pdspec.layers.base import Borrowed, MatrixShape, Placement, Source
from pdspec.layers.matrix import MatrixLayer
from pdspec.quant.interface import Shard, StoredTensor, as_slice
from pdspec.quant.unquantized import Unquantized

_TOKENS_AT_ONCE = 4096  # while weights are copied out of a packed matrix


class Embedding(MatrixLayer):
    """Every rank has all of it, so a lookup needs no collective."""

    role = "vocabulary"

    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self._shape = (vocab_size, hidden_size)

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        vocab_size, hidden_size = self._shape
        return [Shard(path, vocab_size, hidden_size, range(vocab_size), range(hidden_size))]

    def load(self, path: str, source: Source) -> None:
        self.matrix = self.kernels.pack(self.read_weight(path, source))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.kernels.embed(self.matrix, tokens)


class LmHead(MatrixLayer):
    """Hidden states to logits. Each rank has an equal run of the vocabulary, and all end up with all the logits."""

    role = "vocabulary"

    def __init__(self, vocab_size: int, hidden_size: int, scale: float = 1.0) -> None:
        """`scale` multiplies the logits."""
        super().__init__()
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.scale = scale
        self._is_reordered = False

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        own = placement.rank.padded_share(self.vocab_size)
        return [Shard(path, self.vocab_size, self.hidden_size, own, range(self.hidden_size))]

    def matrix_shape(self, path: str, placement: Placement) -> MatrixShape:
        return MatrixShape(self._padded_run(placement.rank), self.hidden_size, form=self.form(path, placement))

    def load(self, path: str, source: Source) -> None:
        self._pack(self.read_weight(path, source))

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.linear(hidden, self.matrix)
        if self.scale != 1:
            self.kernels.scale(logits, self.scale)
        return self.kernels.group.all_gather(logits, self.vocab_size)

    def weights_of(self, tokens: Tensor) -> Tensor:
        """[tokens, hidden_size], from whichever rank holds each. All ranks call this together."""
        if self._is_reordered:
            raise ConfigError(
                "the target's lm_head is in activation order, and its rows cannot be copied; "
                "use a checkpoint that leaves it unquantised"
            )
        group = self.kernels.group
        local = tokens - self.matrix.outputs * group.rank.number
        clamped = local.clamp(0, self.matrix.outputs - 1)
        held = (clamped == local)[:, None]
        return group.all_reduce(self.kernels.embed(self.matrix, clamped) * held)

    def _padded_run(self, rank: Rank) -> int:
        return -(-self.vocab_size // rank.size)

    def _pack(self, weight: Weight) -> None:
        """From this rank's run. The last ranks' runs may be short, and are padded."""
        rows = self._padded_run(self.kernels.group.rank)
        if isinstance(weight, Quantized):
            self._is_reordered = weight.form.reordered
            weight = weight.padded(rows)
        elif len(weight) < rows:
            weight = functional.pad(weight, (0, 0, 0, rows - len(weight)))
        self.matrix = self.kernels.pack(weight)


class TiedLmHead(LmHead):
    """It has the embedding's weights. A lone rank shares them, and one of several copies its run."""

    def __init__(
        self, embedding: Embedding, embedding_path: str, vocab_size: int, hidden_size: int, scale: float = 1.0
    ) -> None:
        super().__init__(vocab_size, hidden_size, scale)
        self._embedding = Borrowed(embedding)
        self._embedding_path = embedding_path

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        return super().shards(self._embedding_path, placement)

    def loaded_bytes(self, path: str, placement: Placement) -> int:
        return 0 if placement.rank.size == 1 else super().loaded_bytes(path, placement)

    def load(self, path: str, source: Source) -> None:
        rank = source.placement.rank
        table = self._embedding.module.matrix
        if rank.size == 1:
            self.matrix = table
        elif self.form(path, source.placement):
            super().load(path, source)  # codes cannot be read back from a packed matrix
        else:
            self._pack(_unpack(self.kernels, table, rank.padded_share(self.vocab_size), source.placement.dtype))


class ReducedLmHead(LmHead):
    """A copy of another head, for some of its tokens. It is rounded if its own network's weights are, at loading."""

    def __init__(self, head: Callable[[], LmHead], tokens: Tensor) -> None:
        """`head` is looked up again at loading, since a tied one may have been replaced by then."""
        super().__init__(len(tokens), head().hidden_size, head().scale)
        self._head = head
        self._tokens = tokens

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        return {}

    def form(self, path: str, placement: Placement) -> Form | None:
        return super().form(path, placement) if isinstance(placement.weight_format, Unquantized) else None

    def load(self, path: str, source: Source) -> None:
        weight = self._head().weights_of(self._tokens.to(self.kernels.device))
        own = as_slice(source.placement.rank.padded_share(self.vocab_size))
        weight = weight[own].to(source.placement.dtype)
        form = self.form(path, source.placement)
        self._pack(self.kernels.quantize(weight, form) if form else weight)


def _unpack(kernels: Kernels, table: Matrix, tokens: range, dtype: torch.dtype) -> Tensor:
    ids = torch.arange(tokens.start, tokens.stop, device=kernels.device)
    weight = torch.empty(len(ids), table.inputs, dtype=dtype, device=kernels.device)
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        piece = slice(start, start + _TOKENS_AT_ONCE)
        weight[piece] = kernels.embed(table, ids[piece])
    return weight
