"""The sum over each token's experts, in four launches: group, gate and up, down, and add.

A program multiplies a block of one expert's rows by a tile of its pairs; expert_groups.py says what those are. Results
have a row for each pair, and those of other ranks' experts are never written or added. No shape depends on the routes,
and no sum on the order in which programs run. FP8 activations and reordered inputs add a launch before each product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.kernels.experts import Routes, SharedExpert
from pdspec.kernels.interface import require_activations
from pdspec.kernels.reference.quantized import CHUNK
from pdspec.kernels.triton.expert_groups import Groups, group_pairs
from pdspec.kernels.triton.expert_stacks import ExpertStacks, MatrixStack
from pdspec.kernels.triton.fp8 import INTERPRETED
from pdspec.kernels.triton.plain import plain_tile
from pdspec.kernels.triton.quantized import (
    ProductTiling,
    multiplies_fp8,
    quantized_tile,
    round_activations,
    tilings_for,
)
from pdspec.kernels.triton.routing import RoutesAmong
from pdspec.kernels.triton.rowwise import apply_gate

_BLOCK = 1024  # columns, in a program that reorders or adds
# A gated tile has this many rows of the gate, then as many of the up projection, and so on. A tensor core leaves the
# results of rows that are 8 apart in one thread.
_RUN = tl.constexpr(8)


class ExpertProducts:
    def __init__(self) -> None:
        self._compiled: set[tuple[object, ...]] = set()

    def __call__(self, x: Tensor, routes: Routes, experts: ExpertStacks, shared: SharedExpert | None) -> Tensor:
        _require_shapes(x, routes, experts, shared)
        x = x.contiguous()
        chosen = routes.experts.contiguous()
        stacks = (experts.gate_up, experts.down)
        tilings = list(zip(*(tilings_for(stack.form, x.dtype) for stack in stacks), strict=True))
        kind = (x.dtype, chosen.shape[1], *((s.form, s.gate, s.data.shape, s.bias is None) for s in stacks))
        if kind not in self._compiled and not INTERPRETED:
            self._compiled.add(kind)
            for each in tilings:  # compiles each now, at start-up, rather than when a batch first needs it
                _outputs_of_pairs(x[:1], chosen[:1], experts, *each)

        num_experts = routes.num_experts if isinstance(routes, RoutesAmong) else len(experts.held)
        pairs_each = chosen.numel() / num_experts
        tiling = next((each for each in tilings if pairs_each <= each[0].tokens), tilings[-1])
        outputs = _outputs_of_pairs(x, chosen, experts, *tiling)

        out = torch.empty_like(x)
        shared_parts = (None if part is None else part.contiguous() for part in shared or (None, None))
        _add_experts[(len(x), triton.cdiv(experts.hidden_size, _BLOCK))](
            *(outputs, chosen, routes.weights.contiguous(), *shared_parts, out, experts.held.start, experts.held.stop),
            *(chosen.shape[1], experts.hidden_size, _BLOCK),
        )
        return out


def _require_shapes(x: Tensor, routes: Routes, experts: ExpertStacks, shared: SharedExpert | None) -> None:
    require_activations(x)
    by_token = (len(x), experts.hidden_size)
    by_pair = (len(x), routes.experts.shape[-1])
    shared_output, shared_gate = shared or (None, None)
    for name, tensor, shape in (
        ("activations", x, by_token),
        ("routes", routes.experts, by_pair),
        ("weights", routes.weights, by_pair),
        ("shared output", shared_output, by_token),
        ("shared gate", shared_gate, (len(x), 1)),
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"an expert layer's {name} must be {list(shape)}, not {list(tensor.shape)}")


def _outputs_of_pairs(
    x: Tensor, chosen: Tensor, experts: ExpertStacks, gate_up_tiling: ProductTiling, down_tiling: ProductTiling
) -> Tensor:
    """[pairs, hidden_size]"""
    # Both products take the same tiles of pairs, though their forms may prefer different sizes.
    groups = group_pairs(chosen, experts.held, min(gate_up_tiling.tokens, down_tiling.tokens))
    for stack, tiling in ((experts.gate_up, gate_up_tiling), (experts.down, down_tiling)):
        if stack.order is not None:
            x = _in_order(x, chosen, stack.order, experts.held)
        x = _product(x, groups, stack, tiling)
    return x


def _product(x: Tensor, groups: Groups, stack: MatrixStack, tiling: ProductTiling) -> Tensor:
    """[pairs, outputs], after any gate. `x` has a row for each token, or for each pair."""
    form = stack.form
    num_pairs = len(groups.pairs)
    out = x.new_empty(num_pairs, stack.outputs)
    pairs_per_row = num_pairs // max(len(x), 1)
    chunks = triton.cdiv(x.shape[1], CHUNK)
    x_scales = None
    if form and multiplies_fp8(form, x.dtype):
        x, x_scales = round_activations(x, chunks)
    _, rows, row_length = stack.data.shape
    codes = form.codes if form else None
    group_size = form.group_size if form and form.group_size else chunks * CHUNK
    num_groups = 0 if stack.scales is None else stack.scales.shape[1]
    _multiply_experts[(len(groups.tiles) * triton.cdiv(rows, tiling.outputs),)](
        *(x, x_scales, *groups, stack.data, stack.scales, stack.zeros, stack.row_scales, stack.bias, out),
        *(pairs_per_row, stack.gate, rows, row_length, x.shape[1], codes, group_size, num_groups, chunks),
        *(tiling.tokens, tiling.outputs),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


@triton.jit
def _multiply_experts(
    x, x_scales, pairs, tiles, data, scales, zeros, row_scales, bias, out, PAIRS_PER_ROW: tl.constexpr,
    GATE: tl.constexpr, ROWS: tl.constexpr, ROW_LENGTH: tl.constexpr, INPUTS: tl.constexpr, CODES: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, CHUNKS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    # An expert's tiles are neighbours, so all but the first find its weights in the L2 cache.
    ROW_BLOCKS: tl.constexpr = (ROWS + OUTPUTS - 1) // OUTPUTS
    tile = tiles + 3 * (tl.program_id(0) // ROW_BLOCKS)
    row_block = tl.program_id(0) % ROW_BLOCKS
    expert = tl.load(tile).to(tl.int64)
    start = tl.load(tile + 1)
    end = tl.load(tile + 2)
    if start >= end:
        return

    # Spare pairs repeat the last, and spare rows wrap around. Neither stores anything.
    place = start + tl.arange(0, TOKENS)
    pair = tl.load(pairs + tl.minimum(place, end - 1))
    token = (pair // PAIRS_PER_ROW).to(tl.int64)
    SIZE: tl.constexpr = ROWS // 2 if GATE is not None else ROWS
    STORED: tl.constexpr = OUTPUTS // 2 if GATE is not None else OUTPUTS
    lane = tl.arange(0, OUTPUTS)
    if GATE is not None:
        row = (row_block * STORED + lane // (2 * _RUN) * _RUN + lane % _RUN) % SIZE + lane // _RUN % 2 * SIZE
    else:
        row = (row_block * STORED + lane) % SIZE

    data += expert * ROWS * ROW_LENGTH
    if scales is not None:
        scales += expert * GROUPS * ROWS
        if zeros is not None:
            zeros += expert * GROUPS * ROWS
        if row_scales is not None:
            row_scales += expert * ROWS
        total = quantized_tile(
            x, x_scales, data, scales, zeros, row_scales, token, place < end, row, 0, CHUNKS,
            ROWS, INPUTS, CODES, GROUP, GROUPS, CHUNKS,
        )  # fmt: skip
    else:
        total = plain_tile(x, data, token, row, 0, INPUTS, INPUTS)
    if bias is not None:
        total += tl.load(bias + expert * ROWS + row).to(tl.float32)[:, None]
    if GATE is not None:
        gate, up = total.reshape(STORED // _RUN, 2, _RUN, TOKENS).permute(0, 2, 3, 1).split()
        total = apply_gate(gate, up, GATE).reshape(STORED, TOKENS)

    output = row_block * STORED + tl.arange(0, STORED)[:, None]
    tl.store(out + pair[None, :].to(tl.int64) * SIZE + output, total, (output < SIZE) & (place < end)[None, :])


def _in_order(x: Tensor, chosen: Tensor, orders: Tensor, held: range) -> Tensor:
    """[pairs, columns]: the inputs of each pair, as its expert's columns take them."""
    num_pairs = chosen.numel()
    columns = orders.shape[1]
    out = x.new_empty(num_pairs, columns)
    _reorder_inputs[(num_pairs, triton.cdiv(columns, _BLOCK))](
        *(x, chosen, orders, out, held.start, held.stop),
        *(num_pairs // max(len(x), 1), x.shape[1], columns, _BLOCK),
    )
    return out


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _reorder_inputs(
    x, chosen, orders, out, first_held, end_held, PAIRS_PER_ROW: tl.constexpr, INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64)
    expert = tl.load(chosen + pair)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = (column < COLUMNS) & (expert >= first_held) & (expert < end_held)
    source = tl.load(orders + (expert - first_held) * COLUMNS + column, live, -1)
    values = tl.load(x + pair // PAIRS_PER_ROW * INPUTS + source, source >= 0, 0.0)
    tl.store(out + pair * COLUMNS + column, values, live)


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _add_experts(
    outputs, chosen, weights, shared, shared_gate, out, first_held, end_held, TOP_K: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < SIZE
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        expert = tl.load(chosen + pair)
        is_held = (expert >= first_held) & (expert < end_held)
        output = tl.load(outputs + pair * SIZE + column, live & is_held, 0.0).to(tl.float32)
        total += output * tl.load(weights + pair)
    if shared is not None:
        output = tl.load(shared + token * SIZE + column, live, 0.0).to(tl.float32)
        if shared_gate is not None:
            output *= tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
        total += output
    tl.store(out + token * SIZE + column, total, live)
