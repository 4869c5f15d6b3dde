"""Triton's RoPE and paged attention against the reference, and the work list that shares attention out."""

from unittest import mock

import pytest
import torch

from pdspec.core.rope_config import RopeConfig
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.layers.rope import rope_table
from tests.cuda.compare import close, on_device, quiet_interpreter
from tests.support.tensors import free_pages_before_windows, make_forward_batch, make_kv, random_tree

pytestmark = quiet_interpreter


@pytest.mark.parametrize(
    ("dtype", "heads", "group", "head_dim", "page_size", "window"),
    [
        (torch.bfloat16, 2, 4, 128, 16, 0),
        (torch.float16, 1, 3, 64, 16, 0),
        (torch.float16, 1, 1, 128, 5, 50),
        (torch.float32, 1, 2, 64, 4, 0),
        (torch.float16, 1, 7, 10, 4, 9),
    ],
    ids=str,
)
def test_rope_and_attention_on_ragged_prompts_trees_and_decodes(
    both, device, dtype, heads, group, head_dim, page_size, window
):
    host = make_kv(heads, 2, head_dim, dtype, page_size, pages_each=48)
    caches = [KvCache(host.data.to(device, copy=True), host.page_table.to(device)) for _ in both]
    norms = (*(torch.rand(2, head_dim, device=device) + 0.5), 1e-6) if group == 3 else ()
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), head_dim, 200).to(device), *norms)
    steps = [
        [(0, 0, [0] * 127), (1, 0, [0]), (2, 0, [0] * 32)],
        [(2, 32, [0]), (0, 127, [0]), (1, 1, [0])],  # the first slot of a page, and the last
        [(1, 2, [0] * 4, random_tree(4)), (2, 33, [0] * 9, random_tree(9))],
        [(2, 33, [0] * 9, random_tree(9)), (1, 2, [0] * 20), (0, 128, [0] * 64, random_tree(64))],
    ]
    for runs in steps:
        batch = on_device(make_forward_batch(host, *runs), device, len(runs))
        qkv = torch.randn(len(batch.tokens), heads * (group + 2) * head_dim).to(device, dtype)
        q, expected = (k.rope_and_store(qkv, batch, rotary, kv, 1) for k, kv in zip(both, caches, strict=True))
        close(q, expected, dtype)
        close(caches[0].data, caches[1].data, dtype)
        close(*(k.attention(q, batch, caches[0], 1, window) for k in both), dtype)


def test_keys_and_values_are_stored_alike_without_queries(both, device):
    host = make_kv(2, 1, 32, torch.bfloat16, 16)
    batch = on_device(make_forward_batch(host, (0, 3, [0] * 20)), device, 1)
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), 32, 23).to(device), *torch.rand(2, 32, device=device), 1e-6)
    qkv = torch.randn(20, (4 + 2 * 2) * 32).to(device, torch.bfloat16)
    for kernels in both:
        whole, alone = (KvCache(host.data.to(device, copy=True), host.page_table.to(device)) for _ in range(2))
        kernels.rope_and_store(qkv, batch, rotary, whole, 0)
        kernels.rope_and_store(qkv[:, 4 * 32 :].contiguous(), batch, rotary, alone, 0)
        assert torch.equal(alone.data, whole.data)
        assert not torch.equal(alone.data.cpu(), host.data)


@pytest.mark.parametrize(("nodes", "window"), [(1, 0), (9, 0), (1, 700)])
def test_attention_joins_the_splits_of_long_requests_among_short_ones(both, device, nodes, window):
    from pdspec.kernels.triton.worklist import share_out

    host = make_kv(1, 1, 32, torch.float16, 16, requests=8, pages_each=90)
    kv = KvCache(host.data.normal_().to(device), host.page_table.to(device))
    lengths = [3, 1400, 0, 17, 600, 40, 1, 9]
    runs = [(req_index, length, [0] * nodes, random_tree(nodes)) for req_index, length in enumerate(lengths)]
    batch = on_device(make_forward_batch(host, *runs), device, len(runs))
    assert share_out(batch, 16, window, shares=16, least_keys=256).joins[1, 3] >= 2  # two requests are split
    q = 3 * torch.randn(len(batch.tokens), 4 * 32).to(device, torch.float16)
    close(*(k.attention(q, batch, kv, 0, window) for k in both), torch.float16)


def test_a_head_of_256_with_norms_and_a_scale_of_its_own(both, device):
    host = make_kv(1, 1, 256, torch.bfloat16)
    kv = KvCache(host.data.to(device), host.page_table.to(device))
    batch = on_device(make_forward_batch(host, (1, 0, [0] * 19)), device)
    norms = torch.rand(2, 256, device=device) + 0.5
    rotary = Rotary(rope_table(RopeConfig("default", 1e4), 256, 19).to(device), *norms, 1e-6)
    qkv = torch.randn(19, 4 * 256).to(device, torch.bfloat16)
    q, expected = (k.rope_and_store(qkv, batch, rotary, kv, 0) for k in both)
    close(q, expected, torch.bfloat16)
    close(*(k.attention(q, batch, kv, 0, window=9, scale=0.02) for k in both), torch.bfloat16)


def prompt_batch(runs, device):
    """Each run is (tokens before it, its own tokens)."""
    req_indices = torch.cat([torch.full([count], req_index) for req_index, (_, count) in enumerate(runs)]).to(device)
    prefixes = torch.cat([before + torch.arange(count) for before, count in runs]).to(device)
    return ForwardBatch(
        req_indices, prefixes, req_indices, req_indices, prefixes, torch.ones_like(req_indices), len(runs)
    )


BATCHES = {
    "one request": [(32_000, 1)],
    "one long among many": [(200, 1)] * 100 + [(32_000, 1)] + [(1000, 1)] * 155,
    "even": [(4096, 1)] * 20,
    "more than a block of tiles": [(50, 3), (9, 1)] * 300 + [(100_000, 2)],
    "a chunk beside decodes": [(32_000, 1), (0, 1030), (700, 1), (20_000, 5)],
}


@pytest.mark.parametrize("batch", BATCHES)
def test_the_work_list_covers_each_tile_once_in_even_items_on_a_fixed_grid(both, device, batch):
    from pdspec.kernels.triton.worklist import share_out

    runs = BATCHES[batch]
    shares = 66
    batch = prompt_batch(runs, device)
    work_list = share_out(batch, 4, 0, shares, least_keys=64)
    items = [tuple(item) for item in work_list.items.tolist() if any(item)]
    splits_of = {(first, end): splits for first, end, _, splits in items}

    tiles = []
    start = 0
    for _, count in runs:
        tiles += [(start + first, start + min(first + 4, count)) for first in range(0, count, 4)]
        start += count
    assert sorted(items) == [(*tile, split, splits_of[tile]) for tile in tiles for split in range(splits_of[tile])]

    keys = batch.prefixes.tolist()
    all_keys = sum(keys[first] for first, _ in tiles)
    assert max(keys[first] / splits for first, _, _, splits in items) <= 2 * (all_keys / shares + 1)

    joins = [join for join in work_list.joins.tolist() if any(join)]
    assert [(first, end) for first, end, _, _ in joins] == [tile for tile in tiles if splits_of[tile] > 1]
    for first, end, item, splits in joins:
        assert items[item : item + splits] == [(first, end, split, splits) for split in range(splits)]
        assert item + splits <= shares  # only so many have room for a part

    empty = share_out(prompt_batch([(0, count) for _, count in runs], device), 4, 0, shares, least_keys=64)
    assert [each.shape for each in empty] == [each.shape for each in work_list]


def test_attention_reads_nothing_beyond_a_request(both, device):
    host = make_kv(1, 1, 64, torch.float16, 16)
    kv = KvCache(host.data.fill_(torch.nan).to(device), host.page_table.to(device))
    batch = on_device(make_forward_batch(host, (1, 0, [0] * 19)), device)
    qkv = torch.randn(19, 192).to(device, torch.float16)
    q = both[0].rope_and_store(qkv, batch, Rotary(torch.ones(19, 64, device=device)), kv, 0)
    assert both[0].attention(q, batch, kv, 0).isfinite().all()


def test_a_work_list_serves_every_page_table_of_one_pass_and_no_later_pass(both, device, monkeypatch):
    from pdspec.kernels.triton import attention

    host = make_kv(1, 1, 16, torch.float16)
    caches = [KvCache(host.data.to(device), host.page_table.to(device, copy=True)) for _ in range(3)]
    batch = on_device(make_forward_batch(host, (0, 5, [0])), device)
    q = torch.zeros(1, 16, dtype=torch.float16, device=device)
    both[0].attention(q, batch, caches[0], 0)  # a GPU compiles every tiling here
    share_out = mock.Mock(wraps=attention.share_out)
    monkeypatch.setattr(attention, "share_out", share_out)
    for passes in (1, 2):
        for kv in caches:
            both[0].attention(q, batch._replace(slots=batch.slots.clone()), kv, 0)
        assert share_out.call_count == passes


def test_layers_with_their_own_page_tables_share_a_batch_and_may_free_pages(both, device):
    kernels, reference = both
    host = make_kv(1, 3, 32, torch.float16)
    host.data.normal_()
    host_batch = make_forward_batch(host, (0, 150, [0]), (1, 55, [0] * 9, random_tree(9)), (2, 100, [0] * 20))
    batch = on_device(host_batch, device)
    kv = KvCache(host.data.to(device), host.page_table.to(device))
    q = torch.randn(len(batch.tokens), 2 * 32).to(device, torch.float16)
    for layer, window in enumerate([20, 3, 0]):
        own = free_pages_before_windows(kv, batch, window) if window else kv
        actual = kernels.attention(q, batch._replace(slots=batch.slots + layer), own, layer, window)
        close(actual, reference.attention(q, batch, kv, layer, window), torch.float16)
