"""A layer whose weights are one matrix, made by stacking shards of a checkpoint's modules."""

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.kernels.matrix import Matrix
from pdspec.kernels.quantized import Form, Quantized, Weight
from pdspec.layers.base import Layer, MatrixShape, Placement, Source
from pdspec.layers.shards import common_form, read_shards, scheme_of
from pdspec.quant.interface import Role, Shard, StoredTensor


class MatrixLayer(Layer):
    matrix: Matrix
    role: Role = "projection"

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        raise NotImplementedError

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for shard in self.shards(path, placement):
            tensors |= scheme_of(shard, placement, self.role).tensors(shard)
        return tensors

    def form(self, path: str, placement: Placement) -> Form | None:
        """Refuses shards that one matrix cannot hold."""
        if self.role == "plain":
            return None
        shards = self.shards(path, placement)
        form = common_form(shards, placement, self.role)
        if form:
            _require_whole_groups(shards[0], form, placement.rank)
        return form

    def loaded_bytes(self, path: str, placement: Placement) -> int:
        shards = self.shards(path, placement)
        outputs = sum(len(shard.own_outputs) for shard in shards)
        shape = MatrixShape(outputs, len(shards[0].own_inputs), form=self.form(path, placement))
        return shape.bytes_in(placement.dtype)

    def read_weight(self, path: str, source: Source) -> Weight:
        weight = read_shards(self.shards(path, source.placement), source, self.kernels, self.role)
        if self.role == "plain" and isinstance(weight, Quantized):
            return weight.to_plain()
        return weight


def _require_whole_groups(shard: Shard, form: Form, rank: Rank) -> None:
    """Both ranks beside a cut refuse it."""
    if not form.group_size or form.reordered:
        return
    for cut in (shard.own_inputs.start, shard.own_inputs.stop):
        if cut % form.group_size and cut < shard.inputs:
            raise ConfigError(
                f"--tp-size {rank.size} would cut {shard.name} at input {cut} of {shard.inputs}, inside a group of "
                f"{form.group_size} that shares a scale; use a --tp-size that gives each rank whole groups"
            )
