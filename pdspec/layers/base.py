"""A module that is built from a config alone, and is given its weights later.

So its tensors' names and shapes, and the memory that it will take, can be checked before anything is read.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from pdspec.cache.spec import CacheSpec, KvSpec, Recurrent
from pdspec.core.layout import Rank
from pdspec.kernels.interface import Kernels
from pdspec.kernels.matrix import Gate
from pdspec.kernels.quantized import Form
from pdspec.quant.interface import Checkpoint, StoredTensor, TensorSpec, WeightFormat

_M = TypeVar("_M", bound=nn.Module)


@dataclass(frozen=True)
class Placement:
    """Where a network runs, and how its checkpoint stores projections."""

    rank: Rank
    dtype: torch.dtype
    weight_format: WeightFormat
    scales_kv: bool = False  # whether the cache is FP8, and so takes a checkpoint's scales
    specs: Mapping[str, TensorSpec] = field(default_factory=dict)  # of the checkpoint's tensors, once it is open
    ep_size: int = 1
    skip_list: Container[str] = ()  # in a plan, the modules that are taken to be plain


@dataclass(frozen=True)
class Source:
    """What a network is loaded from."""

    checkpoint: Checkpoint
    placement: Placement
    positions: int  # the length of RoPE tables
    shared: dict[object, Tensor] = field(default_factory=dict)  # tables that several layers use


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    bias: bool = False
    gate: Gate | None = None
    form: Form | None = None

    def bytes_in(self, dtype: torch.dtype) -> int:
        """Without the bias. `dtype` is that of a matrix with no form."""
        rows = 2 * self.outputs if self.gate else self.outputs
        if self.form:
            return self.form.bytes_of(rows, self.inputs)
        return rows * self.inputs * dtype.itemsize


class Layer(nn.Module):
    """`path` is the module's name in the checkpoint, such as model.layers.0.mlp.

    These methods cover only what the layer holds itself. The loader visits its children, and loads any nn.Parameter.
    """

    __call__: Callable[..., Tensor]
    kernels: Kernels  # set by the loader
    cache_spec: CacheSpec | None = None  # for a layer that keeps state between steps

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        """The tensors that `load` will read."""
        return {}

    def loaded_bytes(self, path: str, placement: Placement) -> int:
        return 0

    def matrix_shape(self, path: str, placement: Placement) -> MatrixShape | None:
        """Of the matrix that it multiplies by, for the launch check."""
        return None

    def load(self, path: str, source: Source) -> None:
        """Called after its children are loaded."""

    def adopt(self, name: str, child: _M) -> "Borrowed[_M]":
        """Adds a child whose name in the checkpoint differs between families."""
        self.add_module(name, child)
        return Borrowed(child)


class StoredNames(Protocol):
    """A checkpoint, before any of it is loaded."""

    names: set[str]

    @property
    def specs(self) -> dict[str, TensorSpec]: ...

    def ignore(self, name: str) -> None: ...

    def rename(self, rule: Callable[[str], str | None]) -> None: ...

    def unstack(self, name: str, names: Sequence[str], transposed: bool = False) -> None: ...

    def same(self, a: str, b: str, /) -> bool: ...


class Network(Layer):
    """The root module of one checkpoint: a target, or a draft."""

    def cache_specs(self) -> list[CacheSpec]:
        """What each decoder layer keeps between steps."""
        return [module.cache_spec for module in self.modules() if isinstance(module, Layer) and module.cache_spec]

    def kv_specs(self) -> list[KvSpec]:
        """Those of the layers that keep something for each token."""
        return [spec for spec in self.cache_specs() if not isinstance(spec, Recurrent)]

    def adapt(self, checkpoint: StoredNames) -> None:
        """Called before the checkpoint's tensors are checked, for one that may be laid out in several ways."""


@dataclass(frozen=True)
class Borrowed(Generic[_M]):
    """Refers to a module without making it a child, so that it is neither loaded nor counted twice."""

    module: _M
