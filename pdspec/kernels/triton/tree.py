"""Building trees, accepting a path and compacting its KV. A tree fits one warp, with two nodes to a lane."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.core.config import MASK_BITS
from pdspec.device.batch import Accepted, Candidates, Trees
from pdspec.kernels.triton.bits import LOWEST, count_bits, pack, take_best, unpack

_NODES = tl.constexpr(MASK_BITS)
_COPIED_AT_ONCE = 2048  # elements


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, width = scores.shape
    block = triton.next_power_of_2(width)
    best = scores.new_empty(rows, count)
    columns = scores.new_empty(rows, count, dtype=torch.int64)
    _top[(rows,)](scores.contiguous(), best, columns, width, count, block, num_warps=_warps(block))
    return best, columns


@triton.jit
def _top(scores, best_scores, columns, WIDTH: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    packed = _load_packed(scores + row * WIDTH, WIDTH, BLOCK)
    for place in range(COUNT):
        best, packed = take_best(packed)
        score, column = unpack(best)
        tl.store(best_scores + row * COUNT + place, score)
        tl.store(columns + row * COUNT + place, column)


def build(candidates: Candidates, num_draft_tokens: int) -> tuple[Trees, Tensor]:
    requests, width = candidates.scores.shape
    block = triton.next_power_of_2(width)
    trees = Trees(*(candidates.tokens.new_empty(requests, 1 + num_draft_tokens) for _ in Trees._fields))
    accept_probs = candidates.scores.new_empty(requests, 1 + num_draft_tokens)
    _build[(requests,)](*candidates, *trees, accept_probs, width, 1 + num_draft_tokens, block, num_warps=_warps(block))
    return trees, accept_probs[:, 1:]


@triton.jit
def _build(
    all_tokens, all_scores, all_parents, tokens, parents, depths, masks, accept_probs,
    WIDTH: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    node = tl.arange(0, _NODES)
    packed = _load_packed(all_scores + request * WIDTH, WIDTH, BLOCK)
    number = tl.where(node == 0, 0, -1)  # of the candidate at each node
    parent = tl.zeros([_NODES], tl.int32)
    score = tl.zeros([_NODES], tl.float32)
    mask = tl.full([_NODES], 1, tl.int64)
    for new in range(1, NODES):
        best, packed = take_best(packed)
        best_score, column = unpack(best)
        is_parent = number == tl.load(all_parents + request * WIDTH + column)
        is_new = node == new
        parent = tl.where(is_new, tl.sum(tl.where(is_parent, node, 0), 0), parent)
        mask = tl.where(is_new, tl.sum(tl.where(is_parent, mask, 0), 0) | _bit(node), mask)
        number = tl.where(is_new, column + 1, number)
        score = tl.where(is_new, best_score, score)
    at = request * NODES + node
    live = node < NODES
    tl.store(tokens + at, tl.load(all_tokens + request * WIDTH + number - 1, number > 0, 0), live)
    tl.store(parents + at, parent, live)
    tl.store(depths + at, count_bits(mask) - 1, live)
    tl.store(masks + at, mask, live)
    tl.store(accept_probs + at, tl.exp(score), live)


def accept(trees: Trees, num_draft_tokens: Tensor, samples: Tensor) -> Accepted:
    accepted = Accepted(samples.new_empty(samples.shape), samples.new_empty(len(samples)))
    inputs = (tensor.contiguous() for tensor in (*trees, num_draft_tokens, samples))
    _accept[(len(samples),)](*inputs, *accepted, samples.shape[1], num_warps=1)
    return accepted


@triton.jit(
    do_not_specialize=["width"],
    do_not_specialize_on_alignment=["tokens", "parents", "depths", "masks", "num_draft_tokens"],
)
def _accept(tokens, parents, depths, masks, num_draft_tokens, samples, paths, path_depths, width):
    request = tl.program_id(0)
    node = tl.arange(0, _NODES)
    at = request * width + node
    offered = node <= tl.load(num_draft_tokens + request)
    wanted = tl.load(samples + request * width + tl.load(parents + at, offered, 0))
    rejected = ~offered | (node > 0) & (tl.load(tokens + at, offered, 0) != wanted)
    mask = tl.load(masks + at, offered, -1)
    depth = tl.load(depths + at, offered, 0)
    rejected_bits = tl.sum(tl.where(rejected, _bit(node), 0), 0)
    accepted = offered & (mask & rejected_bits == 0)
    deepest = tl.max(tl.where(accepted, depth, 0), 0)
    last = tl.min(tl.where(accepted & (depth == deepest), node, _NODES), 0)
    on_path = tl.sum(tl.where(node == last, mask, 0), 0) & _bit(node) != 0
    tl.store(paths + request * width + depth, node, on_path)
    tl.store(paths + at, 0, (node > deepest) & (node < width))
    tl.store(path_depths + request, deepest)


def copy_slots(data: Tensor, source: Tensor, destination: Tensor) -> None:
    _, heads, layers, planes_each, page_size, dim = data.shape
    planes = heads * layers * planes_each
    block_dim = triton.next_power_of_2(dim)
    block = max(_COPIED_AT_ONCE // block_dim, 1)
    _copy_slots[(len(source), triton.cdiv(planes, block))](
        *(data, source.contiguous(), destination.contiguous(), source.shape[1]),
        *(data.stride(0), planes, page_size, dim, block, block_dim),
    )


@triton.jit(do_not_specialize=["depth"])
def _copy_slots(
    data, sources, destinations, depth, PAGE_STRIDE: tl.constexpr, PLANES: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """One program makes all of a request's copies in its planes, so they happen in order of depth."""
    plane = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    d = tl.arange(0, BLOCK_DIM)[None, :]
    own = data + plane * (PAGE * DIM) + d
    live = (plane < PLANES) & (d < DIM)
    for copy in range(tl.program_id(0) * depth, (tl.program_id(0) + 1) * depth):
        source = tl.load(sources + copy)
        destination = tl.load(destinations + copy)
        if source != destination:
            entry = tl.load(own + source // PAGE * PAGE_STRIDE + source % PAGE * DIM, live)
            tl.store(own + destination // PAGE * PAGE_STRIDE + destination % PAGE * DIM, entry, live)
            tl.debug_barrier()


@triton.jit
def _load_packed(scores, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    return tl.where(column < WIDTH, pack(tl.load(scores + column, column < WIDTH, 0.0), column), LOWEST)


@triton.jit
def _bit(node):
    return tl.full(node.shape, 1, tl.int64) << node.to(tl.int64)


def _warps(block: int) -> int:
    return min(max(block // 256, 1), 16)
