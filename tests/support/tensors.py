"""Inputs for kernels and networks."""

import random

import torch

from pdspec.core.state_layout import StateLayout
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.delta_net import StateCache
from pdspec.kernels.interface import KvCache


def make_kv(heads, layers, head_dim, dtype, page_size=4, requests=3, pages_each=40, planes=2):
    """Zeroed pages, dealt to the requests in a scattered order."""
    pages = requests * pages_each
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0)) + 1
    data = torch.zeros(1 + pages, heads, layers, planes, page_size, head_dim, dtype=dtype)
    return KvCache(data, order.view(requests, pages_each).int())


def make_states(config, heads, nodes, requests=3, rows=7, device="cpu"):
    """Zeroed states, in scattered pages that each hold `rows` of a head's matrices and some room to spare."""
    layout = StateLayout(config, nodes, rows * config.value_dim)
    pages_each = layout.pages + layout.snapshot_pages
    order = torch.randperm(requests * pages_each, generator=torch.Generator().manual_seed(0)) + 1
    tables = order.view(requests, -1).int().to(device).split([layout.pages, layout.snapshot_pages], 1)
    data = torch.zeros(1 + len(order), heads + 1, layout.page_floats, device=device)[:, :heads]
    snapshot_at, tentative = torch.zeros(2, requests, dtype=torch.int64, device=device)
    return StateCache(layout, data, *(table.contiguous() for table in tables), snapshot_at, tentative)


def make_forward_batch(kv, *runs):
    """Each run is (req_index, start, tokens) for a plain sequence, and has the nodes' parents too for a tree."""
    page_size = kv.data.shape[4]
    entries = []
    for req_index, start, tokens, *tree in runs:
        masks = _tree_masks(*tree) if tree else None
        for i, token in enumerate(tokens):
            page, offset = divmod(start + i, page_size)
            slot = int(kv.page_table[req_index, page]) * page_size + offset
            if masks:
                depth = masks[i].bit_count() - 1
                signed_mask = (masks[i] + 2**63) % 2**64 - 2**63
                entries.append((token, start + depth, slot, req_index, start, signed_mask))
            else:
                entries.append((token, start + i, slot, req_index, start + i, 1))
    return ForwardBatch(*torch.tensor(entries).T.contiguous())


def _tree_masks(parents):
    masks = [1]
    for node, parent in enumerate(parents[1:], 1):
        masks.append(masks[parent] | 1 << node)
    return masks


def free_pages_before_windows(kv, batch, window):
    """The same cache, with the padding page in place of each page that ends before all of its request's windows."""
    page_size = kv.data.shape[4]
    page_table = kv.page_table.clone()
    for req_index in batch.req_indices.unique().tolist():
        first_position = int(batch.positions[batch.req_indices == req_index].min())
        oldest_key = max(first_position + 1 - window, 0)
        page_table[req_index, : oldest_key // page_size] = 0
    assert not torch.equal(page_table, kv.page_table)
    data = kv.data.clone()
    data[0] = torch.nan
    return KvCache(data, page_table)


def random_tree(nodes):
    generator = random.Random(nodes)
    return [0] + [generator.randrange(max(0, node - 3), node) for node in range(1, nodes)]
