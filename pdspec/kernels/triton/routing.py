"""Routing in two launches: the logits in float32, and then each token's choice. reference/experts.py has the steps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.kernels.experts import Router, Routes
from pdspec.kernels.interface import require_activations
from pdspec.kernels.triton.bits import LOWEST, pack, take_best, unpack
from pdspec.kernels.triton.plain import plain_tile

# A router has too few rows to fill a GPU, so for a few tokens its inputs are split, at multiples of _SPLIT_STEP.
_MOST_SPLITS = 16
_SPLIT_STEP = tl.constexpr(256)


class RoutesAmong(Routes):
    """They also say how many experts all ranks have, and so how many tokens to expect for each."""

    num_experts: int


def route(x: Tensor, router: Router, slots: Tensor, page_size: int, processors: int) -> Routes:
    require_activations(x)
    routing = router.routing
    matrix = router.matrix
    num_tokens = len(x)
    if matrix.data.shape != (routing.experts, x.shape[1]) or slots.shape != (num_tokens,):
        raise ValueError(
            f"activations of {list(x.shape)} and slots of {list(slots.shape)} do not fit a router of "
            f"{list(matrix.data.shape)} for {routing.experts} experts"
        )
    parts = _logit_parts(x.contiguous(), matrix.data.contiguous(), processors)
    routes = RoutesAmong(
        x.new_empty(num_tokens, routing.top_k, dtype=torch.int32),
        x.new_empty(num_tokens, routing.top_k, dtype=torch.float32),
    )
    routes.num_experts = routing.experts
    groups = routing.groups if routing.is_grouped else 1
    group_size = routing.experts // groups
    block = (triton.next_power_of_2(groups), triton.next_power_of_2(group_size))
    _choose_experts[(num_tokens,)](
        *(parts, len(parts), matrix.bias, router.correction, slots.contiguous(), router.loads, *routes, routing.scale),
        *(page_size, routing.top_k, routing.scoring == "sigmoid", routing.normalize),
        *(groups, min(routing.top_groups, groups), group_size, *block, _MOST_SPLITS),
        num_warps=max(block[0] * block[1] // 128, 1),
    )
    return routes


def _logit_parts(x: Tensor, weights: Tensor, processors: int) -> Tensor:
    """float32 [splits, tokens, experts], which add up to the logits."""
    num_tokens, inputs = x.shape
    tile = (16, 32) if x.dtype == torch.float32 else (64, 64)  # tokens and experts; float32 uses no tensor cores
    token_blocks = triton.cdiv(num_tokens, tile[0])
    row_blocks = triton.cdiv(len(weights), tile[1])
    steps = triton.cdiv(inputs, _SPLIT_STEP.value)
    wanted = triton.cdiv(processors, max(token_blocks * row_blocks, 1))
    steps_each = triton.cdiv(steps, min(wanted, _MOST_SPLITS))
    splits = triton.cdiv(steps, steps_each)
    parts = x.new_empty(splits, num_tokens, len(weights), dtype=torch.float32)
    _router_logits[(token_blocks, row_blocks, splits)](
        *(x, weights, parts, num_tokens, steps_each, len(weights), inputs, *tile),
        num_stages=1 if x.dtype == torch.float32 else 4,
    )
    return parts


@triton.jit(do_not_specialize=["num_tokens", "steps_each"])
def _router_logits(
    x, weights, parts, num_tokens, steps_each, ROWS: tl.constexpr, INPUTS: tl.constexpr, TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split = tl.program_id(2)
    first_column = split * steps_each * _SPLIT_STEP
    end_column = tl.minimum(first_column + steps_each * _SPLIT_STEP, INPUTS)
    # Spare rows and tokens repeat the last, and store nothing.
    own_token = tl.minimum(token, num_tokens - 1)
    total = plain_tile(x, weights, own_token, tl.minimum(row, ROWS - 1), first_column, end_column, INPUTS)
    at = (split * num_tokens + token[None, :]) * ROWS + row[:, None]
    tl.store(parts + at, total, (row[:, None] < ROWS) & (token[None, :] < num_tokens))


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["slots"])
def _choose_experts(
    parts, splits, bias, correction, slots, loads, chosen, weights, scale, PAGE: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    # Each group is padded to BLOCK_SIZE.
    lane = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)
    expert = lane // BLOCK_SIZE * GROUP_SIZE + lane % BLOCK_SIZE
    live = (lane // BLOCK_SIZE < GROUPS) & (lane % BLOCK_SIZE < GROUP_SIZE)
    logits = tl.zeros(lane.shape, tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        at = (split * tl.num_programs(0) + token) * (GROUPS * GROUP_SIZE) + expert
        logits += tl.load(parts + at, live & (split < splits), 0.0)
    if bias is not None:
        logits += tl.load(bias + expert, live, 0.0).to(tl.float32)

    if SIGMOID:
        scores = tl.sigmoid(logits)
        merits = scores
        if correction is not None:
            merits += tl.load(correction + expert, live, 0.0)
    else:
        merits = tl.where(live, logits, -float("inf"))
        scores = tl.exp(merits - tl.max(merits, 0))
        scores /= tl.sum(scores, 0)

    # Packed merits all differ and have an order, NaN included, so the choice is always TOP_K real experts.
    on_offer = tl.where(live, pack(merits, expert), LOWEST)
    if TOP_GROUPS < GROUPS:
        by_group = on_offer.reshape(BLOCK_GROUPS, BLOCK_SIZE)
        on_offer = _within_best_groups(by_group, SIGMOID, GROUPS, TOP_GROUPS).reshape(lane.shape)
    is_chosen = _among_best(on_offer, TOP_K)

    factors = tl.where(is_chosen, scores, 0.0)
    if NORMALIZE:
        factors /= tl.sum(factors, 0) + 1e-20
    pair = token * TOP_K + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    tl.store(chosen + pair, expert, is_chosen)
    tl.store(weights + pair, factors * scale, is_chosen)
    is_counted = tl.load(slots + token) >= PAGE
    tl.atomic_add(loads + expert, tl.full(lane.shape, 1, tl.int64), is_chosen & is_counted, sem="relaxed")


@triton.jit
def _within_best_groups(packed, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """`packed` is [groups, experts in one]. Those of the other groups become LOWEST."""
    best = tl.max(packed, 1)
    merits, _ = unpack(best)
    if SIGMOID:
        second, _ = unpack(tl.max(tl.where(packed == best[:, None], LOWEST, packed), 1))
        merits += second
    group = tl.arange(0, packed.shape[0])
    is_kept = _among_best(tl.where(group < GROUPS, pack(merits, group), LOWEST), TOP_GROUPS)
    return tl.where(is_kept[:, None], packed, LOWEST)


@triton.jit
def _among_best(packed, COUNT: tl.constexpr):
    rest = packed
    for _ in range(COUNT):
        rest = take_best(rest)[1]
    return rest != packed
