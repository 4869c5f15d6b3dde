"""Gathers Python values from all ranks, as JSON. PyTorch would send pickles, which can run code."""

import json
import sys
from typing import Any

import torch
from torch import distributed

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "dict": dict}


def all_gather(own: Any) -> list[Any]:
    """Each rank's `own`, in rank order."""
    ranks = distributed.get_world_size()
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    data = torch.frombuffer(bytearray(dumps(own)), dtype=torch.uint8)
    sizes = torch.empty(ranks, dtype=torch.int64, device=device)
    distributed.all_gather_into_tensor(sizes, torch.tensor([len(data)], device=device))
    padded = torch.zeros(int(sizes.max()), dtype=torch.uint8, device=device)
    padded[: len(data)] = data
    gathered = padded.new_empty(ranks, len(padded))
    distributed.all_gather_into_tensor(gathered.view(-1), padded)
    return [loads(row[:size].tobytes()) for row, size in zip(gathered.cpu().numpy(), sizes.tolist(), strict=True)]


def dumps(value: Any) -> bytes:
    """For scalars, ranges, dtypes, the built-in collections and pdspec's named tuples."""
    return json.dumps(_flatten(value)).encode()


def loads(data: bytes) -> Any:
    return _restore(json.loads(data))


def _flatten(value: Any) -> Any:
    """A scalar stays. Anything else becomes a list that starts with its kind."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case range():
            return ["range", value.start, value.stop, value.step]
        case torch.dtype():
            return ["dtype", str(value).removeprefix("torch.")]
        case dict():
            return ["dict", *map(_flatten, value.items())]
        case tuple() if hasattr(value, "_fields"):
            return ["record", type(value).__module__, type(value).__name__, *map(_flatten, value)]
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [kind, *map(_flatten, value)]
    raise TypeError(f"ranks cannot exchange a {type(value).__name__}")


def _restore(flat: Any) -> Any:
    if not isinstance(flat, list):
        return flat
    kind = flat[0]
    items = [_restore(item) for item in flat[1:]]
    if kind == "range":
        return range(*items)
    if kind == "dtype":
        return _dtype(*items)
    if kind == "record":
        return _record(*items)
    return _COLLECTIONS[kind](items)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} is not a dtype")
    return dtype


def _record(module: str, name: str, *fields: Any) -> Any:
    """It imports nothing, and runs none of the class's code."""
    found = None
    if module.startswith("pdspec.") and module in sys.modules:
        found = vars(sys.modules[module]).get(name)
    if not (isinstance(found, type) and issubclass(found, tuple)):
        raise ValueError(f"{module}.{name} is not one of pdspec's named tuples")
    return tuple.__new__(found, fields)
