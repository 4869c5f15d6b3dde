"""Reads a checkpoint one tensor at a time, checking each against the shape that the network expects."""

import hashlib
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.distributed.group import ALONE, Group
from pdspec.loader import hub

_MADE_UP_PERIOD = 1_000_003  # made-up weights repeat, as drawing billions takes minutes; a prime, so no two rows match

Index = tuple[slice, ...]  # into a tensor's leading dimensions; an empty one gives the whole tensor


class _Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weights:
    """Tensors by name, in one dtype. This base class makes them up, the same in every process: --load-format dummy."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.names: set[str] = set()  # of the tensors on offer; made-up weights offer none, and give any
        self._taken: dict[str, _Spec] = {}
        self._digests: dict[str, str] = {}  # of the tensors that were taken whole

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, own: Index = ()) -> Tensor:
        """The slice `own` of a tensor whose whole shape is `shape`."""
        spec = _Spec(shape, dtype or self.dtype)
        self._taken[name] = spec
        tensor = self._load(name, own)
        if tensor.shape == shape:
            self._digests[name] = self._digest(name, tensor)
        return tensor

    def ignore(self, name: str) -> None:
        """Lets the checkpoint hold a tensor that the network does not need."""
        self.names.discard(name)

    def finish(self, group: Group = ALONE) -> str:
        """A digest of all that was taken, whatever its path or sharding. All ranks of `group` call this together.

        It is made from whole tensors, which are dealt to the ranks by size, so that each hashes an equal share.
        """
        by_size = sorted(self._taken, key=lambda name: (math.prod(self._taken[name].shape), name))
        own = by_size[group.rank.number :: group.rank.size]
        share = [(name, self._digests.get(name) or self._digest(name)) for name in own]
        digests = [entry for entries in group.gather_objects(share) for entry in entries]
        return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()[:16]

    def _load(self, name: str, own: Index) -> Tensor:
        spec = self._taken[name]
        return self._read(name, spec, own).to(spec.dtype).contiguous()

    def _digest(self, name: str, whole: Tensor | None = None) -> str:
        spec = self._taken[name]
        return f"made up {spec.dtype} {torch.Size(spec.shape)}"

    def _read(self, name: str, spec: _Spec, own: Index) -> Tensor:
        shape, dtype = spec
        if "norm" in name or not dtype.is_floating_point:
            return torch.full(shape, dtype.is_floating_point)[own]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        count = math.prod(shape)
        period = torch.empty(min(count, _MADE_UP_PERIOD)).uniform_(-0.03, 0.03, generator=generator).to(dtype)
        return period.repeat(-(-count // len(period)))[:count].view(shape)[own]


class _Safetensors:
    def __init__(self, file: Path) -> None:
        self._file = file
        with _open(file) as shard:
            names = shard.keys()
            self.shapes = {name: tuple(shard.get_slice(name).get_shape()) for name in names}

    def read(self, name: str, own: Index) -> Tensor:
        with _open(self._file) as shard:  # anew each time, so that the file's pages do not stay mapped
            tensor: Tensor = shard.get_slice(name)[own] if own else shard.get_tensor(name)
            return tensor


class _Pickle:
    def __init__(self, file: Path) -> None:
        tensors = load_pickle(file)
        if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise ConfigError(f"{file} does not hold tensors by name")
        self._tensors: dict[str, Tensor] = tensors
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(self, name: str, own: Index) -> Tensor:
        return self._tensors[name].detach()[own]


class Checkpoint(Weights):
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._folder = folder
        self._files: dict[str, _Safetensors | _Pickle] = {}
        for path in _shards(folder):
            file = _Pickle(path) if path.suffix == ".bin" else _Safetensors(path)
            self._files |= dict.fromkeys(file.shapes, file)
        self.names = {name for name in self._files if not name.endswith("rotary_emb.inv_freq")}

    def finish(self, group: Group = ALONE) -> str:
        if unknown := sorted(self.names - self._taken.keys()):
            raise ConfigError(f"{self._folder} has tensors that its config does not explain: {', '.join(unknown[:5])}")
        contents = super().finish(group)
        self._files.clear()
        return contents

    def _digest(self, name: str, whole: Tensor | None = None) -> str:
        return digest(self._load(name, ()) if whole is None else whole)

    def _read(self, name: str, spec: _Spec, own: Index) -> Tensor:
        if name not in self._files:
            raise ConfigError(f"{self._folder} lacks the tensor {name}")
        file = self._files[name]
        if file.shapes[name] != spec.shape:
            raise ConfigError(f"{self._folder}: {name} is {list(file.shapes[name])}, but must be {list(spec.shape)}")
        tensor = file.read(name, own)
        if spec.dtype.is_floating_point and (not tensor.is_floating_point() or tensor.itemsize < 2):
            raise ConfigError(f"{self._folder}: {name} is {tensor.dtype}, and quantised weights are not supported")
        return tensor


def open_weights(source: ModelSource, dtype: torch.dtype) -> Weights:
    return Weights(dtype) if source.dummy else Checkpoint(hub.fetch_weights(source), dtype)


def digest(tensor: Tensor) -> str:
    import xxhash  # like safetensors, not needed for made-up weights, which run on a host that has only torch

    return xxhash.xxh3_128_hexdigest(tensor.view(torch.uint8).numpy().data)


def load_pickle(file: Path) -> object:
    """Tensors and plain containers only, so that a file cannot run code."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling raises many unrelated types
        raise ConfigError(f"cannot read {file} as plain tensors: {str(error).splitlines()[:1]}") from error


def _shards(folder: Path) -> list[Path]:
    index = hub.read_json(folder / "model.safetensors.index.json", required=False)
    shards = sorted({folder / name for name in index.get("weight_map", {}).values()})
    if shards := shards or sorted(folder.glob("model*.safetensors")) or list(folder.glob(hub.PICKLE_FILE)):
        return shards
    raise ConfigError(f"{folder} has no model.safetensors; for random weights, give --load-format dummy")


def _open(file: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from error
