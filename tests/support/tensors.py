"""Inputs for kernels and networks."""

import random

import torch

from pdspec.kernels.interface import KvCache, Rows


def make_kv(heads, layers, head_dim, dtype, page_size=4, seats=3, pages_each=40):
    """Zeroed pages, dealt to the seats in a scattered order."""
    order = torch.randperm(seats * pages_each, generator=torch.Generator().manual_seed(0)) + 1
    data = torch.zeros(seats * pages_each + 1, heads, layers, 2, page_size, head_dim, dtype=dtype)
    return KvCache(data, order.view(seats, pages_each).int())


def make_rows(kv, *runs):
    """Each run is (seat, start, tokens) for a plain sequence, or (seat, start, tokens, parents) for a tree."""
    size, columns = kv.data.shape[4], []
    for seat, start, tokens, *tree in runs:
        depths, masks = [], []
        for i, token in enumerate(tokens):
            slot = int(kv.page_table[seat, (start + i) // size]) * size + (start + i) % size
            if tree:
                depths.append(depths[tree[0][i]] + 1 if i else 0)
                masks.append((masks[tree[0][i]] if i else 0) | 1 << i)
                columns.append((token, start + depths[i], slot, seat, start, (masks[i] + 2**63) % 2**64 - 2**63))
            else:
                columns.append((token, start + i, slot, seat, start + i, 1))
    return Rows(*torch.tensor(columns).T.contiguous())


def random_tree(nodes):
    generator = random.Random(nodes)
    return [0] + [generator.randrange(max(0, node - 3), node) for node in range(1, nodes)]
