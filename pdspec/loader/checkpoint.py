"""Gives a network its weights one slice at a time, checking each against the shape that the network expects."""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.distributed.group import ALONE, Group
from pdspec.loader import hub
from pdspec.loader.checksum import Region, checksum, combine, num_elements
from pdspec.loader.files import WeightFile, load_pickle, open_file
from pdspec.quant.interface import StoredTensor, TensorSpec

__all__ = ["Checkpoint", "Index", "Weights", "load_pickle", "names_at_hand", "open_weights", "read_names"]

# Made-up weights repeat, as generating billions takes minutes. The period is a prime, so that no two rows match.
_MADE_UP_PERIOD = 1_000_003
# A tensor is read, converted and checksummed in blocks of about this many elements, which stay in the CPU's cache.
_BLOCK_ELEMENTS = 1 << 19
_MISMATCH = "Check that the files are complete, and that config.json is theirs"

Index = tuple[slice, ...]  # into a tensor's leading dimensions; an empty one selects all of it


class Weights:
    """Tensors by name, in one dtype. This base class makes them up, the same in every process: --load-format dummy."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.names: set[str] = set()  # of the tensors on offer; made-up weights list none, and give any
        self._taken: dict[str, TensorSpec] = {}

    @property
    def bytes_read(self) -> int:
        """The tensor data that this rank has read from the files so far."""
        return 0

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """Of the tensors on offer."""
        return {}

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, own: Index = ()) -> Tensor:
        """The slice `own` of a tensor whose full shape is `shape`. It is contiguous, and the caller's to keep."""
        spec = TensorSpec(shape, dtype or self.dtype)
        self._taken[name] = spec
        return self._read(name, spec, own).to(spec.dtype).contiguous()

    def ignore(self, name: str) -> None:
        """Lets the checkpoint hold a tensor that the network does not need."""
        self.names.discard(name)

    def rename(self, rule: Callable[[str], str | None]) -> None:
        """Maps the files' names to the network's, before anything is taken. None drops a tensor."""

    def unstack(self, name: str, names: Sequence[str], transposed: bool = False) -> None:
        """Offers a tensor's slices along its first dimension in its place, under `names`.

        A tensor with one value is offered under each of them. With `transposed`, so are the slices, which are matrices.
        """

    def check(self, expected: Mapping[str, StoredTensor]) -> None:
        """Refuses a missing, misshapen, mistyped or unknown tensor by name, from the files' headers alone."""

    def same(self, first: str, second: str) -> bool:
        """Whether two tensors have equal shapes and values. Made-up tensors depend on their names."""
        return first == second

    def finish(self, group: Group = ALONE) -> str:
        """A digest of all that the ranks of `group` took, which they call together.

        It follows the tensors' names, shapes, dtypes and values, and not their path, file type or sharding.
        """
        taken: dict[str, TensorSpec] = {}
        for of_rank in group.gather_objects(self._taken):
            taken |= of_rank
        checksums = self._checksums(taken, group)
        return _hash([[name, *_describe(taken[name]), checksums.get(name)] for name in sorted(taken)])

    def _checksums(self, taken: Mapping[str, TensorSpec], group: Group) -> dict[str, int]:
        return {}

    def _read(self, name: str, spec: TensorSpec, own: Index) -> Tensor:
        shape, dtype = spec
        if "norm" in name or not dtype.is_floating_point:
            return torch.full(shape, dtype.is_floating_point)[own]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        count = math.prod(shape)
        period = torch.empty(min(count, _MADE_UP_PERIOD)).uniform_(-0.03, 0.03, generator=generator)
        repeats = math.ceil(count / len(period))
        return period.to(dtype).repeat(repeats)[:count].view(shape)[own]


class _Stored(NamedTuple):
    """Where a tensor is kept."""

    file: WeightFile
    name: str  # in that file
    place: int | None = None  # along the first dimension of that tensor, if it is one of a stack
    transposed: bool = False

    @property
    def spec(self) -> TensorSpec:
        shape, dtype = self.file.specs[self.name]
        if self.place is not None:
            shape = shape[1:]
        return TensorSpec(shape[::-1] if self.transposed else shape, dtype)

    def read(self, region: Region) -> Tensor:
        if self.place is None:
            return self.file.read(self.name, region)
        if self.transposed:
            return self._replace(transposed=False).read(region[::-1]).T
        return self.file.read(self.name, (range(self.place, self.place + 1), *region))[0]


class Checkpoint(Weights):
    """The weights in a folder. Opening it reads only headers, and `take` reads only the slice that it returns."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._folder = folder
        self._files = [open_file(path) for path in hub.weight_files(folder)]
        self._stored = {name: _Stored(file, name) for file in self._files for name in file.specs}
        self._slice_checksums: dict[tuple[str, Region], int] = {}
        self._closed_bytes = 0  # read from files that are now closed
        self.names = {name for name in self._stored if not name.endswith("rotary_emb.inv_freq")}

    @property
    def bytes_read(self) -> int:
        return self._closed_bytes + sum(file.bytes_read for file in self._files)

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: self._stored[name].spec for name in self.names}

    def rename(self, rule: Callable[[str], str | None]) -> None:
        renamed: dict[str, _Stored] = {}
        offered = set()
        for name, stored in self._stored.items():
            new_name = rule(name)
            if new_name is None:
                continue
            if new_name in renamed:
                raise ConfigError(f"{self._folder}: {renamed[new_name].name} and {stored.name} are both {new_name}")
            renamed[new_name] = stored
            if name in self.names:
                offered.add(new_name)
        self._stored = renamed
        self.names = offered

    def unstack(self, name: str, names: Sequence[str], transposed: bool = False) -> None:
        stored = self._stored.pop(name)
        self.names.remove(name)
        shape = stored.spec.shape
        is_shared = math.prod(shape) == 1
        if not is_shared and (shape[0] != len(names) or (transposed and len(shape) != 3)):
            raise ConfigError(
                f"{self._folder}: {stored.name} is {list(shape)}, but must be a stack of {len(names)}. {_MISMATCH}"
            )
        for place, new_name in enumerate(names):
            if new_name in self._stored:
                raise ConfigError(f"{self._folder}: {new_name} is stored both apart and in {stored.name}")
            self._stored[new_name] = stored if is_shared else stored._replace(place=place, transposed=transposed)
        self.names.update(names)

    def check(self, expected: Mapping[str, StoredTensor]) -> None:
        for name, tensor in expected.items():
            found = self._find(name).spec.dtype
            if tensor.dtype not in (None, found):
                raise ConfigError(f"{self._folder}: {name} is {found}, but must be {tensor.dtype}. {_MISMATCH}")
            if not tensor.raw and not tensor.dtype:
                self._require_unquantised(name)
            self._require_shape(name, tuple(tensor.shape))
        self._refuse_unknown({*expected, *self._taken})

    def same(self, first: str, second: str) -> bool:
        left = self._find(first)
        right = self._find(second)
        if left.spec.shape != right.spec.shape:
            return False
        for _, block in _blocks(_region(left.spec.shape, ())):
            if not torch.equal(left.read(block).float(), right.read(block).float()):
                return False
        return True

    def finish(self, group: Group = ALONE) -> str:
        contents = super().finish(group)
        self._closed_bytes = self.bytes_read
        self._files.clear()
        self._stored.clear()
        return contents

    def _checksums(self, taken: Mapping[str, TensorSpec], group: Group) -> dict[str, int]:
        self._refuse_unknown(set(taken))
        checksums = _gather_checksums(self._slice_checksums, taken, group)
        incomplete = sorted(taken.keys() - checksums.keys())
        if not incomplete:
            return checksums
        # No rank took some part of these, or the ranks' slices overlap unevenly. Each now reads an equal share.
        self._slice_checksums = {}
        for name in incomplete:
            share = group.rank.share(taken[name].shape[0])
            self._read(name, taken[name], (slice(share.start, share.stop),))
        return checksums | _gather_checksums(self._slice_checksums, taken, group)

    def _read(self, name: str, spec: TensorSpec, own: Index) -> Tensor:
        self._require_shape(name, spec.shape)
        if spec.dtype.is_floating_point and spec.dtype.itemsize > 1:
            self._require_unquantised(name)
        region = _region(spec.shape, own)
        values = torch.empty([len(run) for run in region], dtype=spec.dtype)
        total = 0
        for index, block in _blocks(region):
            part = values[index].copy_(self._stored[name].read(block))
            total += checksum(part, block, spec.shape)
        self._slice_checksums[name, region] = total
        return values

    def _find(self, name: str) -> _Stored:
        if name not in self._stored:
            raise ConfigError(f"{self._folder} lacks the tensor {name}. {_MISMATCH}")
        return self._stored[name]

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        found = self._find(name).spec.shape
        if found != shape:
            raise ConfigError(f"{self._folder}: {name} is {list(found)}, but must be {list(shape)}. {_MISMATCH}")

    def _require_unquantised(self, name: str) -> None:
        dtype = self._find(name).spec.dtype
        if not dtype.is_floating_point or dtype.itemsize < 2:
            raise ConfigError(
                f"{self._folder}: {name} is {dtype}, and config.json does not say how it is quantised. {_MISMATCH}"
            )

    def _refuse_unknown(self, explained: set[str]) -> None:
        if unknown := sorted(self.names - explained):
            raise ConfigError(f"{self._folder} has tensors that its config does not explain: {', '.join(unknown[:5])}")


def open_weights(source: ModelSource, dtype: torch.dtype) -> Weights:
    if source.dummy:
        return Weights(dtype)
    return Checkpoint(hub.fetch_weights(source), dtype)


def read_names(source: ModelSource) -> set[str]:
    """Of a checkpoint's tensors. It downloads the weights only if no index lists them."""
    if source.dummy:
        return set()
    return names_at_hand(source) or hub.indexed_names(source) or open_weights(source, torch.float32).names


def names_at_hand(source: ModelSource) -> set[str]:
    """The same, but empty unless all the weights are here already and can be read. It downloads only the config."""
    if source.dummy:
        return set()
    folder = hub.fetch(source, hub.CONFIG_FILES)
    try:
        return Checkpoint(folder, torch.float32).names
    except ConfigError:
        return set()


def _gather_checksums(
    own: Mapping[tuple[str, Region], int], taken: Mapping[str, TensorSpec], group: Group
) -> dict[str, int]:
    """The checksum of each tensor that the slices of all ranks tile."""
    parts: dict[str, dict[Region, int]] = defaultdict(dict)
    for of_rank in group.gather_objects(own):
        for (name, region), value in of_rank.items():
            parts[name][region] = value
    totals = {name: combine(regions, taken[name].shape) for name, regions in parts.items()}
    return {name: total for name, total in totals.items() if total is not None}


def _region(shape: tuple[int, ...], own: Index) -> Region:
    region = [range(size) for size in shape]
    for dim, part in enumerate(own):
        region[dim] = region[dim][part]
        if region[dim].step != 1:
            raise ValueError(f"a slice of a weight cannot have a step: {part}")
    return tuple(region)


def _blocks(region: Region) -> Iterator[tuple[Index, Region]]:
    """Cuts a region along its first dimension. Gives each block's place in the region, and in the full tensor."""
    if not region:
        yield (), ()
    elif num_elements(region):
        rows_per_block = max(1, _BLOCK_ELEMENTS // num_elements(region[1:]))
        for start in range(0, len(region[0]), rows_per_block):
            rows = slice(start, start + rows_per_block)
            yield (rows,), (region[0][rows], *region[1:])


def _describe(spec: TensorSpec) -> tuple[str, tuple[int, ...]]:
    return str(spec.dtype).removeprefix("torch."), spec.shape


def _hash(record: object) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()[:16]
