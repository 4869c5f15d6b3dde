"""A hybrid model's state on the device: KV for its attention layers, and a recurrent state for its delta nets."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdspec.cache.caches import GroupedCaches, LayerCache
from pdspec.cache.tables import PageTables
from pdspec.core.layout import Rank
from pdspec.core.state_layout import StateLayout
from pdspec.core.step import PADDING_PAGE, SchedulerOutput, SnapshotGrant, StateGrant
from pdspec.device.batch import Accepted, ForwardBatch, ScheduledBatch
from pdspec.device.copies import upload
from pdspec.device.mrope import Mrope
from pdspec.device.request_states import RequestStates
from pdspec.kernels.delta_net import DeltaWeights, StateCache
from pdspec.kernels.interface import Kernels


def state_cache(pool: Tensor, layout: StateLayout, rank: Rank, requests: int) -> StateCache:
    """Of requests that have no states yet. `pool` is uint8 [pages, page_bytes]."""
    heads = len(rank.share(layout.config.key_heads))
    data = pool.view(torch.float32)[:, : heads * layout.page_floats].unflatten(1, (heads, -1))

    def table(columns: int) -> Tensor:
        return torch.full((requests, columns), PADDING_PAGE, dtype=torch.int32, device=pool.device)

    def zeros() -> Tensor:
        return torch.zeros(requests, dtype=torch.int64, device=pool.device)

    return StateCache(layout, data, table(layout.pages), table(layout.snapshot_pages), zeros(), zeros())


class HybridCaches(GroupedCaches):
    """`tables` has a place for each attention layer, and `weights` an entry for each delta net."""

    def __init__(
        self,
        data: Tensor,
        tables: PageTables,
        states: RequestStates,
        kernels: Kernels,
        cache: StateCache,
        weights: Sequence[DeltaWeights],
        mrope: Mrope | None = None,
    ) -> None:
        super().__init__(data, tables, states, kernels, mrope)
        self._cache = cache
        self._weights = DeltaWeights.stack(weights)

    def layer(self, layer: int, batch: ForwardBatch) -> LayerCache:
        recurrent = self._cache.layout.config.layers
        earlier = sum(index < layer for index in recurrent)
        if layer in recurrent:
            return LayerCache(self._kv, earlier, batch, self._cache)
        return super().layer(layer - earlier, batch)

    def upload(self, scheduler_output: SchedulerOutput) -> None:
        for new_request in scheduler_output.new_requests:
            req_index = new_request.req_index
            self._cache.pages[req_index].fill_(PADDING_PAGE)
            self._cache.snapshot_at[req_index].zero_()
            self._cache.tentative[req_index].fill_(bool(new_request.sampling.grammar))
        for grant in scheduler_output.states:
            self._start(grant)
        if scheduler_output.snapshots:
            self._await_snapshots(scheduler_output.snapshots)

    def commit_states(self, batch: ScheduledBatch, accepted: Accepted, roots: Tensor) -> None:
        self._kernels.commit_states(self._cache, self._weights, batch, accepted, roots)

    def _start(self, grant: StateGrant) -> None:
        cache = self._cache
        device = cache.data.device
        pages = upload(grant.pages, device)
        cache.pages[grant.req_index] = pages
        own = pages[: cache.layout.snapshot_pages]
        if grant.snapshot:
            cache.data.index_copy_(0, own, cache.data[upload(grant.snapshot, device)])
        elif grant.is_new:
            cache.data.index_fill_(0, own, 0)

    def _await_snapshots(self, grants: Sequence[SnapshotGrant]) -> None:
        cache = self._cache
        rows = np.full((len(grants), 2 + cache.layout.snapshot_pages), PADDING_PAGE)
        for row, grant in zip(rows, grants, strict=True):
            row[: 2 + len(grant.pages)] = grant.req_index, grant.position, *grant.pages
        uploaded = upload(rows, cache.data.device)
        cache.snapshot_at[uploaded[:, 0]] = uploaded[:, 1]
        cache.snapshot_pages[uploaded[:, 0]] = uploaded[:, 2:].int()
