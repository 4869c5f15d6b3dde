"""Loads a network's weights, one module at a time, after checking that all of them are there."""

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from pdspec.core import progress
from pdspec.distributed.group import ALONE
from pdspec.kernels.interface import Kernels
from pdspec.layers.base import Layer, Network, Placement, Source
from pdspec.loader.checkpoint import Weights
from pdspec.quant.extras import is_optional
from pdspec.quant.interface import StoredTensor

_is_without_weights = ContextVar("is_without_weights", default=False)


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    return nn.Parameter(parameter.to("meta"), requires_grad=False) if _is_without_weights.get() else None


# Registered once. PyTorch's hooks are global, and adding or removing one breaks any thread that is building a module.
register_module_parameter_registration_hook(_on_meta)  # type: ignore[arg-type]


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """The parameters of modules that this thread builds inside take no memory. Their buffers are made as usual."""
    token = _is_without_weights.set(True)
    try:
        yield
    finally:
        _is_without_weights.reset(token)


def weight_bytes(network: Network, placement: Placement) -> int:
    """The memory that the network will take on one rank. Biases and RoPE tables are left out."""
    return sum(_own_bytes(path, module, placement) for path, module in network.named_modules())


def check_network(network: Network, weights: Weights, placement: Placement) -> Placement:
    """Refuses a checkpoint whose headers do not fit the network. The result knows the checkpoint's tensors."""
    network.adapt(weights)
    placement = dataclasses.replace(placement, specs=weights.specs)
    expected: dict[str, StoredTensor] = {}
    for path, module in _children_first(network, ""):
        expected |= _own_tensors(path, module, placement)
    for name in list(filter(is_optional, weights.names)):
        weights.ignore(name)
    weights.check(expected)
    return placement


def load_network(
    network: Network, weights: Weights, kernels: Kernels, placement: Placement, positions: int, alone: bool = False
) -> str:
    """`placement` comes from check_network. Returns a digest of the weights.

    All ranks call this together, unless one holds the network `alone`.
    """
    source = Source(weights, placement, positions)
    total = weight_bytes(network, placement)
    loaded = 0
    with progress.stage("Loading weights", lambda: progress.share_of_bytes(loaded, total)):
        for path, module in _children_first(network, ""):
            _load_torch_tensors(path, module, weights, kernels)
            if isinstance(module, Layer):
                module.kernels = kernels
                module.load(path, source)
            loaded += _own_bytes(path, module, placement)
    network.eval()
    return weights.finish(ALONE if alone else kernels.group)


def _children_first(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _children_first(child, _join(path, name))
    yield path, module


def _own_tensors(path: str, module: nn.Module, placement: Placement) -> dict[str, StoredTensor]:
    tensors = {
        _join(path, name): StoredTensor(tuple(tensor.shape), raw=not tensor.is_floating_point())
        for name, tensor in _torch_tensors(module).items()
    }
    if isinstance(module, Layer):
        tensors |= module.tensors(path, placement)
    return tensors


def _own_bytes(path: str, module: nn.Module, placement: Placement) -> int:
    size = sum(tensor.numel() for tensor in _torch_tensors(module).values()) * placement.dtype.itemsize
    if isinstance(module, Layer):
        size += module.loaded_bytes(path, placement)
    return size


def _torch_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What a plain PyTorch module saves of its own: parameters, and buffers that persist."""
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            tensors[name] = buffer
    return tensors


def _load_torch_tensors(path: str, module: nn.Module, weights: Weights, kernels: Kernels) -> None:
    """Every rank has all of them, in the type of the activations that they will meet."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.to(kernels.device))
    for name, empty in _torch_tensors(module).items():
        if empty.is_floating_point():
            tensor = weights.take(_join(path, name), *empty.shape).to(kernels.activation_dtype(weights.dtype))
        else:
            tensor = weights.take(_join(path, name), *empty.shape, dtype=empty.dtype)
        tensor = tensor.to(kernels.device, copy=True)
        if isinstance(empty, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, name, tensor)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
