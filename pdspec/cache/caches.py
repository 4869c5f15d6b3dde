"""One network's state on the device, as its layers and the step see it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from pdspec.cache.tables import PageTables
from pdspec.core.step import SchedulerOutput
from pdspec.device.batch import Accepted, ForwardBatch, ScheduledBatch
from pdspec.device.mrope import Mrope
from pdspec.device.request_states import RequestStates
from pdspec.kernels.delta_net import StateCache
from pdspec.kernels.interface import Kernels, KvCache

Forward = Callable[..., tuple[Tensor, ...]]


class LayerCache(NamedTuple):
    kv: KvCache
    layer: int  # the layer's place in a page of `kv`, or in `states`
    batch: ForwardBatch  # with the slots of the layer's own page table
    states: StateCache | None = None  # for a recurrent layer


class Caches:
    """For a network that keeps all of its layers in the first page table, as a draft model does."""

    def __init__(self, kv: KvCache, kernels: Kernels, mrope: Mrope | None = None) -> None:
        self._mrope = mrope
        self._kv = kv
        self._kernels = kernels

    def layer(self, layer: int, batch: ForwardBatch) -> LayerCache:
        """Where a layer reads and writes its KV in this forward pass."""
        return LayerCache(self._kv, layer, batch)

    def bind(self, forward: Forward) -> Forward:
        """Makes `forward(batch, *tensors, caches=...)` a function of `(batch, *tensors)`, on the fast path."""
        return self._record(partial(forward, caches=self))

    def commit(self, sources: Tensor, destinations: Tensor) -> None:
        """Moves the accepted draft tokens' KV from their slots in the tree to those in the sequence."""
        self._kernels.copy_slots(self._kv, sources, destinations)

    def commit_states(self, batch: ScheduledBatch, accepted: Accepted, roots: Tensor) -> None:
        """Applies the accepted paths to any recurrent states. `roots` are positions."""

    def upload(self, scheduler_output: SchedulerOutput) -> None:
        """Takes what a step says about recurrent states, before it runs."""

    def _record(self, forward: Forward) -> Forward:
        recorded = self._kernels.record(forward)
        if not (mrope := self._mrope):
            return recorded
        return lambda batch, *tensors: recorded(mrope(batch), *tensors)


class GroupedCaches(Caches):
    """For a network whose layers are dealt into `tables`. Callers give slots of the first table."""

    def __init__(
        self, data: Tensor, tables: PageTables, states: RequestStates, kernels: Kernels, mrope: Mrope | None = None
    ) -> None:
        """`data` is the network's part of the pool, as KvCache has it."""
        self._kvs = [KvCache(data, page_table) for page_table in states.page_tables]
        super().__init__(self._kvs[0], kernels, mrope)
        self._tables = tables
        self._states = states
        self._batches: list[ForwardBatch] = []  # by table, while a bound forward pass runs

    def layer(self, layer: int, batch: ForwardBatch) -> LayerCache:
        table, place = self._tables.places[layer]
        if table and self._batches:
            batch = self._batches[table]
        elif table:
            batch = batch._replace(slots=self._states.other_slots(batch.slots)[table - 1])
        return LayerCache(self._kvs[table], place, batch)

    def bind(self, forward: Forward) -> Forward:
        """The other tables' slots are arguments of what is recorded, which can hold no torch operation."""
        others = self._tables.count - 1
        if not others:
            return super().bind(forward)

        def with_slots(batch: ForwardBatch, *tensors: Tensor) -> tuple[Tensor, ...]:
            self._batches = [batch, *(batch._replace(slots=slots) for slots in tensors[:others])]
            try:
                return forward(batch, *tensors[others:], caches=self)
            finally:
                self._batches = []

        recorded = self._record(with_slots)

        def bound(batch: ForwardBatch, *tensors: Tensor) -> tuple[Tensor, ...]:
            return recorded(batch, *self._states.other_slots(batch.slots).unbind(), *tensors)

        return bound

    def commit(self, sources: Tensor, destinations: Tensor) -> None:
        all_sources = [sources]
        all_destinations = [destinations]
        if self._tables.count > 1:
            all_sources += self._states.other_slots(sources).unbind()
            all_destinations += self._states.other_slots(destinations).unbind()
        for table, kind in enumerate(self._tables.kinds):
            kind.commit(self._kernels, self._kvs[table], all_sources[table], all_destinations[table])
