"""The files that hold weights. Each lists its tensors from its header, and reads a region of one without the rest."""

import itertools
import json
import math
import os
import zipfile
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from pdspec.core.errors import ConfigError
from pdspec.loader.checksum import Region, num_elements
from pdspec.quant.interface import TensorSpec

_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_MAX_MAPPED_BYTES = 64 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "BOOL": torch.bool,
}


class WeightFile(Protocol):
    specs: dict[str, TensorSpec]
    bytes_read: int  # of tensor data

    def read(self, name: str, region: Region) -> Tensor:
        """In the file's dtype. It may be a view of the file, so copy what you keep."""


def open_file(path: Path) -> WeightFile:
    if path.suffix == ".bin":
        return _PickleFile(path)
    return _SafetensorsFile(path)


def load_pickle(path: Path, mmap: bool = False) -> object:
    """Tensors and plain containers only, so that a file cannot run code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # unpickling raises many unrelated types
        raise ConfigError(f"cannot read {path} as plain tensors: {str(error).splitlines()[:1]}") from error


class _SafetensorsFile:
    """Read with pread. Through a mapping, a slice of columns would bring every column's pages into the process."""

    def __init__(self, path: Path) -> None:
        import safetensors  # made-up weights need none of this, and run on a host that has only torch

        self._path = path
        self.bytes_read = 0
        try:
            # The library validates the header against the file, but does not give out the offsets.
            with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
                header = json.loads(file.read(header_bytes))
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error
        header.pop("__metadata__", None)
        self.specs: dict[str, TensorSpec] = {}
        self._offsets: dict[str, int] = {}
        for name, entry in header.items():
            dtype = _DTYPES.get(entry["dtype"], torch.uint8)  # the other types are packed into bytes
            self.specs[name] = TensorSpec(tuple(entry["shape"]), dtype)
            self._offsets[name] = _LENGTH_BYTES + header_bytes + entry["data_offsets"][0]

    def read(self, name: str, region: Region) -> Tensor:
        shape, dtype = self.specs[name]
        raw = torch.empty(num_elements(region) * dtype.itemsize, dtype=torch.uint8)
        buffer = raw.numpy().data
        starts, length = _contiguous_runs(region, shape)
        run_bytes = length * dtype.itemsize
        try:
            with self._path.open("rb", buffering=0) as file:
                for index, start in enumerate(starts):
                    run = buffer[index * run_bytes : (index + 1) * run_bytes]
                    self._fill(run, file.fileno(), self._offsets[name] + start * dtype.itemsize)
        except OSError as error:
            raise ConfigError(f"cannot read {self._path}: {error}") from error
        return raw.view(dtype).view([len(run) for run in region])

    def _fill(self, buffer: memoryview, descriptor: int, offset: int) -> None:
        while buffer:
            count = os.preadv(descriptor, [buffer], offset)
            if not count:
                raise OSError("it became shorter while it was being read")
            self.bytes_read += count
            offset += count
            buffer = buffer[count:]


class _PickleFile:
    """Mapped, and mapped anew every so often, which lets go of the pages that have been read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mappable = zipfile.is_zipfile(path)  # files from before torch 1.6 can only be read in full
        self._tensors = self._load()
        self._mapped_bytes = 0
        self.specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in self._tensors.items()}
        self.bytes_read = 0
        if not self._mappable:
            self.bytes_read = sum(tensor.nbytes for tensor in self._tensors.values())

    def read(self, name: str, region: Region) -> Tensor:
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._tensors = self._load()
            self._mapped_bytes = 0
        index = tuple(slice(run.start, run.stop) for run in region)
        values = self._tensors[name].detach()[index]
        if self._mappable:
            self.bytes_read += values.nbytes
            self._mapped_bytes += values.nbytes
        return values

    def _load(self) -> dict[str, Tensor]:
        tensors = load_pickle(self._path, mmap=self._mappable)
        if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise ConfigError(f"{self._path} does not hold tensors by name")
        return tensors


def _contiguous_runs(region: Region, shape: tuple[int, ...]) -> tuple[list[int], int]:
    """Where each unbroken run of a region's elements starts in a row-major tensor, and the length that all have."""
    sliced = [dim for dim, size in enumerate(shape) if len(region[dim]) < size]
    if not sliced:
        return [0], math.prod(shape)
    last = sliced[-1]
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    outer_offsets = [[index * strides[dim] for index in region[dim]] for dim in range(last)]
    first = region[last].start * strides[last]
    starts = [first + sum(offsets) for offsets in itertools.product(*outer_offsets)]
    return starts, len(region[last]) * strides[last]
