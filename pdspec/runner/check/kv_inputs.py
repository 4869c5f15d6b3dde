"""Batches, pages and page tables for the cases on KV. They have their real strides, for which Triton compiles."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.cache.pool import views
from pdspec.core.config import MASK_BITS
from pdspec.device.batch import ForwardBatch
from pdspec.device.memory import sparse_zeros
from pdspec.runner.check.trial import Trial

SHARPNESS = 3.0  # the spread of scores. A few keys decide each output, so a lost or a stray key shows
_LONG_CONTEXT = 4200  # a GPU splits these keys many ways
_LIGHT_CONTEXT = 1100  # and a CPU a few
_POSITIONS = 50


class Run(NamedTuple):
    """One request's tokens."""

    context: int
    num_tokens: int
    tree: bool = False


def long_context(trial: Trial) -> int:
    return _LONG_CONTEXT if trial.thorough else _LIGHT_CONTEXT


def rope_table(trial: Trial, rotated: int) -> Tensor:
    """float32 [positions, rotated], of random angles."""
    angles = trial.normal(_POSITIONS, rotated // 2, scale=2, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], 1)


def scattered_batch(trial: Trial, pages: int) -> ForwardBatch:
    """Tokens to be stored, with random slots and positions."""
    slots = trial.permutation(pages * trial.sizes.page_size)[:19]
    unused = torch.zeros_like(slots)
    return ForwardBatch(unused, trial.integers(0, _POSITIONS, len(slots)), slots, unused, unused, unused)


def filled_pages(trial: Trial, part: int, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """A small pool on the device, and a copy of its last layer on the host.

    Requests share the pages, each in an order of its own. The last one stands for the padding page, and holds NaN.
    """
    sizes = trial.sizes
    pages = pages_for(trial, min(long_context(trial), sizes.context_length) + MASK_BITS)
    data = empty_pages(trial, part, pages + 1)
    contents = trial.normal(pages + 1, data.shape[1], 1, *data.shape[3:], scale=scale, dtype=sizes.dtype)
    contents[pages] = torch.nan
    contents = contents.to(sizes.kv_dtype)
    data[:, :, -1] = trial.on_device(contents[:, :, 0])
    return data, contents


def scenarios(trial: Trial, longest: int, group: int) -> dict[str, list[Run]]:
    """Contexts are uneven, and some end at the edge of a page."""
    sizes = trial.sizes
    page = min(sizes.page_size, longest)
    nodes = sizes.nodes
    chunk = min(sizes.config.scheduler.chunk_size, longest, 1100 if trial.thorough else 37)
    batches = {
        "one request": [Run(longest - 1, 1)],
        "uneven requests": [Run(page, 1), Run(longest // 2, 1), Run(0, 1), Run(page - 1, 1)],
        "prompts beside trees": [
            Run(longest - 1, nodes, tree=True),
            Run(min(3, longest - 1), nodes, tree=True),
            Run(0, min(chunk, 70)),
            Run((longest - chunk) // 4, chunk),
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
        batches[f"{count} tokens each"] = [Run(context, count, tree) for context in contexts]
        num_tokens *= 2
    others = trial.integers(0, min(longest, 300), sizes.config.scheduler.max_running - 1).tolist()
    for num_tokens in sorted({1, nodes}):
        batches[f"a full batch of {num_tokens} tokens each"] = [
            Run(context, num_tokens, True) for context in (longest - 1, *others)
        ]
    return batches


def forward_batch(trial: Trial, runs: list[Run]) -> ForwardBatch:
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
        positions=trial.integers(0, _POSITIONS, len(req_indices)),
        slots=unused,
        req_indices=torch.tensor(req_indices),
        prefixes=torch.tensor(prefixes),
        masks=torch.tensor(masks),
        runs=len(runs),
    )


def free_pages(table: Tensor, runs: list[Run], window: int, page_size: int, padding_page: int) -> None:
    """Points the entries before each request's window at the padding page, as a sliding layer's are."""
    for req_index, run in enumerate(runs):
        oldest_key = max(run.context + 1 - window, 0)
        table[req_index, : oldest_key // page_size] = padding_page


def pages_for(trial: Trial, slots: int) -> int:
    return 1 + -(-slots // trial.sizes.page_size)


def empty_pages(trial: Trial, part: int, pages: int) -> Tensor:
    """One network's part of a small pool: [pages, heads, layers, planes, page_size, head_dim]."""
    sizes = trial.sizes
    pool = sparse_zeros(pages, sizes.page_bytes, dtype=torch.uint8, device=trial.kernels.device)
    return views(pool, sizes.layout, sizes.rank)[part]


def page_table(trial: Trial, max_requests: int, pages: int) -> Tensor:
    """int32 [requests, the real width]. A request meets a page again only after all the others."""
    width = -(-trial.sizes.slots // trial.sizes.page_size)
    places = trial.integers(0, pages, max_requests, 1) + torch.arange(width)
    return trial.permutation(pages)[places % pages].int()
