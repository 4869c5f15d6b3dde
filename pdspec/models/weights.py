"""Reads a checkpoint one tensor at a time, checking each against the shape that the network expects."""

import hashlib
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.models import hub

_MADE_UP_PERIOD = 1_000_003  # made-up weights repeat, as drawing billions takes minutes; a prime, so no two rows match


class Weights:
    """Tensors by name, in one dtype. This base class makes them up, the same in every process: --load-format dummy."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.names: set[str] = set()  # of the tensors on offer; made-up weights offer none, and give any
        self._digests: dict[str, str] = {}

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        tensor = self._read(name, shape, dtype).to(dtype).contiguous()
        self._digests[name] = self._digest(tensor)
        return tensor

    def ignore(self, name: str) -> None:
        """Lets the checkpoint hold a tensor that the network does not need."""
        self.names.discard(name)

    def finish(self) -> str:
        """A digest of all that was taken, whatever its path or sharding."""
        return hashlib.sha256(repr(sorted(self._digests.items())).encode()).hexdigest()[:16]

    def _digest(self, tensor: Tensor) -> str:
        return f"made up {tensor.dtype} {tensor.shape}"

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if "norm" in name or not dtype.is_floating_point:
            return torch.full(shape, dtype.is_floating_point)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        count = math.prod(shape)
        period = torch.empty(min(count, _MADE_UP_PERIOD)).uniform_(-0.03, 0.03, generator=generator).to(dtype)
        return period.repeat(-(-count // len(period)))[:count].view(shape)


class Checkpoint(Weights):
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._folder = folder
        self._readers: dict[str, Callable[[str], Tensor]] = {}
        for file in _shards(folder):
            self._readers |= _index_pickle(file) if file.suffix == ".bin" else _index_safetensors(file)
        self.names = {name for name in self._readers if not name.endswith("rotary_emb.inv_freq")}

    def finish(self) -> str:
        if unknown := sorted(self.names - self._digests.keys()):
            raise ConfigError(f"{self._folder} has tensors that its config does not explain: {', '.join(unknown[:5])}")
        self._readers.clear()
        return super().finish()

    def _digest(self, tensor: Tensor) -> str:
        return digest(tensor)

    def _read(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if name not in self._readers:
            raise ConfigError(f"{self._folder} lacks the tensor {name}")
        tensor = self._readers[name](name)
        if tensor.shape != shape:
            raise ConfigError(f"{self._folder}: {name} is {list(tensor.shape)}, but must be {list(shape)}")
        if dtype.is_floating_point and (not tensor.is_floating_point() or tensor.itemsize < 2):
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


def _index_safetensors(file: Path) -> dict[str, Callable[[str], Tensor]]:
    def read(name: str) -> Tensor:
        with _open(file) as shard:  # anew each time, so that the file's pages do not stay mapped
            tensor: Tensor = shard.get_tensor(name)
            return tensor

    with _open(file) as shard:
        return dict.fromkeys(shard.keys(), read)


def _index_pickle(file: Path) -> dict[str, Callable[[str], Tensor]]:
    tensors = load_pickle(file)
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ConfigError(f"{file} does not hold tensors by name")
    return dict.fromkeys(tensors, lambda name: tensors[name].detach())


def _open(file: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"cannot read {file}: {error}") from error
