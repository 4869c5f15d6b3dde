"""Cases for the operations on KV. Pages and page tables have their real strides, for which Triton compiles."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.cache.pool import views
from pdspec.core.config import MASK_BITS
from pdspec.device.batch import ForwardBatch
from pdspec.device.memory import sparse_zeros
from pdspec.kernels.eager_attention import eager_attention
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.kernels.quantized import FP8
from pdspec.runner.check.trial import Comparison, Trial, error_of

_LONG_CONTEXT = 4200  # a GPU splits these keys many ways
_LIGHT_CONTEXT = 1100  # and a CPU a few
_SHARPNESS = 3.0  # the spread of scores. A few keys decide each output, so a lost or a stray key shows


class _Run(NamedTuple):
    """One request's tokens."""

    context: int
    num_tokens: int
    tree: bool = False


def rope_and_store(trial: Trial) -> Iterator[Comparison]:
    sizes = trial.sizes
    for part, network in enumerate(sizes.networks):
        heads, kv_heads = sizes.heads(network)
        dim = network.head_dim
        angles = trial.normal(50, dim // 2, scale=2, dtype=torch.float32)
        rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1))
        if network.qk_norm:
            q_norm, k_norm = 1 + trial.normal(2, dim, scale=0.5, dtype=torch.float32)
            rotary = Rotary(rotary.table, q_norm, k_norm, network.eps)
        if sizes.kv_dtype == FP8:
            rotary = dataclasses.replace(rotary, key_scale=0.3, value_scale=0.07)

        pages = _pages_for(trial, 20)
        slots = trial.permutation(pages * sizes.page_size)[:19]
        unused = torch.zeros_like(slots)
        positions = trial.integers(0, len(angles), len(slots))
        batch = ForwardBatch(unused, positions, slots, unused, unused, unused)
        qkv = trial.normal(len(slots), (heads + 2 * kv_heads) * dim)
        layer = sizes.layout.parts[part].shape[0] - 1  # the last in a page
        kv = KvCache(_empty_pages(trial, part, pages), _page_table(trial, 1, pages).to(trial.kernels.device))
        expected_kv = KvCache(torch.zeros(pages, kv_heads, 1, *kv.data.shape[3:], dtype=sizes.kv_dtype), unused)

        device_qkv, device_batch, device_rotary = trial.on_device((qkv, batch, rotary))
        actual = trial.kernels.rope_and_store(device_qkv, device_batch, device_rotary, kv, layer)
        expected = trial.reference.rope_and_store(qkv, batch, rotary, expected_kv, 0)
        error = error_of((actual, kv.layer(layer)), (expected, expected_kv.layer(0)))
        yield Comparison(f"{heads} query heads and {kv_heads} KV heads of {dim}", error)


def attention(trial: Trial) -> Iterator[Comparison]:
    sizes = trial.sizes
    long_context = _LONG_CONTEXT if trial.thorough else _LIGHT_CONTEXT
    for part, network in enumerate(sizes.networks):
        heads, kv_heads = sizes.heads(network)
        # Requests share these pages, each in an order of its own. One more stands for the padding page.
        pages = _pages_for(trial, min(long_context, sizes.context_length) + MASK_BITS)
        contents = trial.normal(pages + 1, kv_heads, 1, 2, sizes.page_size, network.head_dim, dtype=sizes.dtype)
        contents[pages] = torch.nan
        contents = contents.to(sizes.kv_dtype)
        layer = sizes.layout.parts[part].shape[0] - 1  # the last in a page
        data = _empty_pages(trial, part, pages + 1)
        data[:, :, layer] = trial.on_device(contents[:, :, 0])
        scale = network.attention_scale
        spread = _SHARPNESS  # of the queries, such that scores have that spread whatever their scale
        if scale is not None:
            spread /= scale * network.head_dim**0.5

        for window in sorted(set(network.windows)):
            longest = min(max(long_context, window + 100), sizes.context_length)
            for name, runs in _scenarios(trial, longest, heads // kv_heads).items():
                table = _page_table(trial, len(runs), pages)
                if window:
                    _free_pages(table, runs, window, sizes.page_size, padding_page=pages)
                batch = _forward_batch(trial, runs)
                q = trial.normal(len(batch.req_indices), heads * network.head_dim, scale=spread)
                kv = KvCache(data, trial.on_device(table))
                actual = trial.kernels.attention(trial.on_device(q), trial.on_device(batch), kv, layer, window, scale)
                expected = eager_attention(q.float(), batch, KvCache(contents, table), 0, window, scale)
                case = f"{name}, {heads} heads of {network.head_dim}, up to {longest} keys, window {window or 'off'}"
                yield Comparison(case, error_of(actual, expected))


def copy_slots(trial: Trial) -> Iterator[Comparison]:
    """A path that stays where it is, and one whose every slot is overwritten once it has moved."""
    depth = trial.sizes.nodes - 1
    if not depth:
        return
    pages = _pages_for(trial, 2 * depth + 1)
    slots = trial.permutation(pages * trial.sizes.page_size)
    source = torch.stack([slots[:depth], slots[depth + 1 : 2 * depth + 1]])
    destination = slots[: 2 * depth].view(2, depth)

    data = _empty_pages(trial, 0, pages)
    head_dim = data.shape[-1]
    contents = (trial.normal(*data.shape[:-1], 1) + trial.normal(head_dim)).to(data.dtype)
    data.copy_(contents)
    table = _page_table(trial, 1, pages)
    trial.kernels.copy_slots(KvCache(data, trial.on_device(table)), *trial.on_device((source, destination)))
    trial.reference.copy_slots(KvCache(contents, table), source, destination)
    yield Comparison(f"paths of {depth}", error_of(data, contents))


def _scenarios(trial: Trial, longest: int, group: int) -> dict[str, list[_Run]]:
    """Contexts are uneven, and some end at the edge of a page."""
    sizes = trial.sizes
    page = min(sizes.page_size, longest)
    nodes = sizes.nodes
    chunk = min(sizes.config.scheduler.chunk_size, longest, 1100 if trial.thorough else 37)
    batches = {
        "one request": [_Run(longest - 1, 1)],
        "uneven requests": [_Run(page, 1), _Run(longest // 2, 1), _Run(0, 1), _Run(page - 1, 1)],
        "prompts beside trees": [
            _Run(longest - 1, nodes, tree=True),
            _Run(min(3, longest - 1), nodes, tree=True),
            _Run(0, min(chunk, 70)),
            _Run((longest - chunk) // 4, chunk),
        ],
    }
    if not trial.thorough:
        return batches

    # The tokens of an average request choose the tiling, so these double until they pass the largest tile.
    num_tokens = 2
    while num_tokens * group <= 256:
        tree = num_tokens <= MASK_BITS
        count = min(num_tokens, longest)
        contexts = (longest - count, (longest - count) // 7, 0)
        batches[f"{count} tokens each"] = [_Run(context, count, tree) for context in contexts]
        num_tokens *= 2
    others = trial.integers(0, min(longest, 300), sizes.config.scheduler.max_running - 1).tolist()
    for num_tokens in sorted({1, nodes}):
        batches[f"a full batch of {num_tokens} tokens each"] = [
            _Run(context, num_tokens, True) for context in (longest - 1, *others)
        ]
    return batches


def _forward_batch(trial: Trial, runs: list[_Run]) -> ForwardBatch:
    req_indices: list[int] = []
    prefixes: list[int] = []
    masks: list[int] = []
    for req_index, run in enumerate(runs):
        req_indices += [req_index] * run.num_tokens
        if run.tree:
            prefixes += [run.context] * run.num_tokens
            masks += trial.tree(run.num_tokens)[1]
        else:
            prefixes += range(run.context, run.context + run.num_tokens)
            masks += [1] * run.num_tokens
    unused = torch.zeros(len(req_indices), dtype=torch.int64)
    return ForwardBatch(
        tokens=unused,
        positions=unused,
        slots=unused,
        req_indices=torch.tensor(req_indices),
        prefixes=torch.tensor(prefixes),
        masks=torch.tensor(masks),
        runs=len(runs),
    )


def _free_pages(table: Tensor, runs: list[_Run], window: int, page_size: int, padding_page: int) -> None:
    """Points the entries before each request's window at the padding page, as a sliding layer's are."""
    for req_index, run in enumerate(runs):
        oldest_key = max(run.context + 1 - window, 0)
        table[req_index, : oldest_key // page_size] = padding_page


def _pages_for(trial: Trial, slots: int) -> int:
    return 1 + -(-slots // trial.sizes.page_size)


def _empty_pages(trial: Trial, part: int, pages: int) -> Tensor:
    """One network's part of a small pool: [pages, heads, layers, 2, page_size, head_dim]."""
    sizes = trial.sizes
    pool = sparse_zeros(pages, sizes.page_bytes, dtype=torch.uint8, device=trial.kernels.device)
    return views(pool, sizes.layout, sizes.rank)[part]


def _page_table(trial: Trial, max_requests: int, pages: int) -> Tensor:
    """int32 [requests, the real width]. A request meets a page again only after all the others."""
    width = -(-trial.sizes.slots // trial.sizes.page_size)
    places = trial.integers(0, pages, max_requests, 1) + torch.arange(width)
    return trial.permutation(pages)[places % pages].int()
