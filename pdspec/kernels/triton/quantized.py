"""Products with quantised matrices.

A program multiplies a block of outputs by a block of tokens, one chunk of inputs at a time. The weights are the left
operand, so a few tokens waste little of a tensor core. They are widened in registers, and serve all the block's tokens.
Few tokens make too few blocks to fill a GPU. The inputs are then split too, and a second kernel adds the parts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.kernels.quantized import FP8_MAX, Form
from pdspec.kernels.reference.quantized import CHUNK, QuantizedMatrix
from pdspec.kernels.triton.dots import fp8_dot, register_dot
from pdspec.kernels.triton.fp8 import INTERPRETED, as_bytes, has_fp8_arithmetic, load_widened, to_fp8
from pdspec.kernels.triton.tiles import is_hopper
from pdspec.kernels.triton.widening import widen

_CHUNK = tl.constexpr(CHUNK)
_FP8_MAX = tl.constexpr(FP8_MAX)
_PROGRAMS_EACH = 4  # for a multiprocessor, where the inputs are split
_LEAST_CHUNKS = 4  # in a split
_ADDED_AT_ONCE = 1024
_ROUNDED_CHUNKS = 8  # in one program


class ProductTiling(NamedTuple):
    tokens: int
    outputs: int
    warps: int
    stages: int
    splits_inputs: bool


_HOPPER_TILINGS = (
    ProductTiling(16, 64, 4, 4, True),
    ProductTiling(64, 64, 4, 3, True),
    ProductTiling(128, 128, 8, 3, False),
)
# All are chosen from the compiler's output, and none spills. These fit the smallest GPUs' 99 KB of shared memory.
_TILINGS = (ProductTiling(16, 64, 4, 3, True), ProductTiling(64, 64, 4, 3, True), ProductTiling(64, 128, 8, 2, False))
# FP8 operands take half the shared memory, but each chunk's product needs registers of its own.
_FP8_TILINGS = (
    ProductTiling(16, 64, 4, 5, True),
    ProductTiling(64, 64, 4, 4, True),
    ProductTiling(64, 128, 8, 4, False),
)
# A step of a plain product is half a chunk.
_PLAIN_TILINGS = (
    ProductTiling(16, 64, 4, 6, True),
    ProductTiling(64, 64, 4, 4, True),
    ProductTiling(128, 128, 8, 3, False),
)
_FLOAT32_TILINGS = (ProductTiling(16, 32, 4, 1, True),)  # its products do not use tensor cores


def multiplies_fp8(form: Form, dtype: torch.dtype) -> bool:
    """Whether activations are rounded to FP8, with a scale for each chunk of each token."""
    is_asked = form.codes == "fp8" and form.activations == "fp8" and dtype != torch.float32
    return is_asked and form.group_size % CHUNK == 0 and has_fp8_arithmetic()


class QuantizedProduct:
    def __init__(self, processors: int) -> None:
        self._programs = _PROGRAMS_EACH * processors
        self._compiled: set[tuple[object, ...]] = set()

    def __call__(self, x: Tensor, matrix: QuantizedMatrix) -> Tensor:
        """[tokens, the matrix's rows], before any gate."""
        if x.shape[1] != matrix.inputs:
            raise ValueError(f"rows of {x.shape[1]} cannot multiply a matrix of {matrix.inputs} inputs")
        x = matrix.in_order(x).contiguous()
        tilings = tilings_for(matrix.form, x.dtype)
        kind = (matrix.form, x.dtype, matrix.data.shape, matrix.columns, matrix.bias is None)
        if kind not in self._compiled and not INTERPRETED:
            self._compiled.add(kind)
            for each in tilings:  # compiles each now, at start-up, rather than when a batch first needs it
                self._run(x, matrix, each)
        tiling = next((each for each in tilings if len(x) <= each.tokens), tilings[-1])
        return self._run(x, matrix, tiling)

    def _run(self, x: Tensor, matrix: QuantizedMatrix, tiling: ProductTiling) -> Tensor:
        form = matrix.form
        num_tokens = len(x)
        rows = len(matrix.data)
        chunks = triton.cdiv(matrix.columns, CHUNK)
        row_blocks = triton.cdiv(rows, tiling.outputs)
        splits = 1
        if tiling.splits_inputs:
            splits = max(min(self._programs // row_blocks, chunks // _LEAST_CHUNKS), 1)
        chunks_each = triton.cdiv(chunks, splits)
        splits = triton.cdiv(chunks, chunks_each)

        out = x.new_empty(num_tokens, rows)
        parts = out if splits == 1 else x.new_empty(splits, num_tokens, rows, dtype=torch.float32)
        x_scales = None
        if multiplies_fp8(form, matrix.dtype):
            x, x_scales = round_activations(x, chunks)
        _multiply[(triton.cdiv(num_tokens, tiling.tokens) * row_blocks, splits)](
            *(x, x_scales, matrix.data, as_bytes(matrix.scales), matrix.zeros, matrix.row_scales, matrix.bias, parts),
            *(num_tokens, rows, x.shape[1], form.codes, form.group_size or chunks * CHUNK, len(matrix.scales)),
            *(chunks, chunks_each, tiling.tokens, tiling.outputs),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            _add_splits[(num_tokens, triton.cdiv(rows, _ADDED_AT_ONCE))](parts, out, splits, rows, _ADDED_AT_ONCE)
        return out


def tilings_for(form: Form | None, dtype: torch.dtype) -> tuple[ProductTiling, ...]:
    """By rising number of tokens. Plain weights have no form."""
    if dtype == torch.float32:
        return _FLOAT32_TILINGS
    if form is None:
        return _PLAIN_TILINGS
    if multiplies_fp8(form, dtype):
        return _FP8_TILINGS
    return _HOPPER_TILINGS if is_hopper() else _TILINGS


def round_activations(x: Tensor, chunks: int) -> tuple[Tensor, Tensor]:
    """FP8 bytes [tokens, chunks * CHUNK], in the order of a matrix's, and their scales [tokens, chunks]."""
    codes = x.new_empty(len(x), chunks * CHUNK, dtype=torch.uint8)
    scales = x.new_empty(len(x), chunks, dtype=torch.float32)
    grid = (len(x), triton.cdiv(chunks, _ROUNDED_CHUNKS))
    _round_to_fp8[grid](x, codes, scales, x.shape[1], chunks, _ROUNDED_CHUNKS)
    return codes, scales


@triton.jit
def _round_to_fp8(x, codes, scales, INPUTS: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = chunk * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    values = tl.load(x + token * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) / _FP8_MAX
    in_words = to_fp8(values / scale).reshape(BLOCK, 2, _CHUNK // 2).permute(0, 2, 1).reshape(BLOCK, _CHUNK)
    tl.store(codes + token * CHUNKS * _CHUNK + column, in_words, chunk < CHUNKS)
    tl.store(scales + token * CHUNKS + chunk, scale, chunk < CHUNKS)


@triton.jit(do_not_specialize=["num_tokens"])
def _multiply(
    x, x_scales, codes, scales, zeros, row_scales, bias, out, num_tokens, ROWS: tl.constexpr, INPUTS: tl.constexpr,
    CODES: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, CHUNKS: tl.constexpr, CHUNKS_EACH: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their weights, which so come from the L2 cache.
    token_blocks = tl.cdiv(num_tokens, TOKENS)
    first_token = tl.program_id(0) % token_blocks * TOKENS
    first_row = tl.program_id(0) // token_blocks * OUTPUTS
    token = (first_token + tl.arange(0, TOKENS)).to(tl.int64)
    # Spare rows wrap around, and store nothing.
    row = (first_row + tl.arange(0, OUTPUTS)) % ROWS

    first_chunk = tl.program_id(1) * CHUNKS_EACH
    end_chunk = tl.minimum(first_chunk + CHUNKS_EACH, CHUNKS)
    total = quantized_tile(
        x, x_scales, codes, scales, zeros, row_scales, token, token < num_tokens, row, first_chunk, end_chunk,
        ROWS, INPUTS, CODES, GROUP, GROUPS, CHUNKS,
    )  # fmt: skip
    if bias is not None:
        total += tl.where(tl.program_id(1) == 0, tl.load(bias + row).to(tl.float32), 0.0)[:, None]
    out_token = first_token + tl.arange(0, TOKENS)[None, :]
    out_row = first_row + tl.arange(0, OUTPUTS)[:, None]
    out += (tl.program_id(1).to(tl.int64) * num_tokens + out_token) * ROWS + out_row
    tl.store(out, total, (out_row < ROWS) & (out_token < num_tokens))


@triton.jit
def quantized_tile(
    x, x_scales, codes, scales, zeros, row_scales, token, live, row, first_chunk, end_chunk, ROWS: tl.constexpr,
    INPUTS: tl.constexpr, CODES: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """float32 [rows, tokens]: the product of those rows and the live tokens, over a run of chunks. `token` is int64."""
    WORDS: tl.constexpr = _CHUNK // 4 if CODES == "int4" or CODES == "fp4" else _CHUNK // 2  # in a chunk
    first_word = row[:, None].to(tl.int64) * (CHUNKS * WORDS)
    x += token[None, :] * INPUTS
    total = tl.zeros([row.shape[0], token.shape[0]], tl.float32)
    for chunk in range(first_chunk, end_chunk):
        start = chunk * _CHUNK
        column = start + tl.arange(0, _CHUNK)
        if x_scales is not None:
            activations = tl.load(x + column[:, None], live[None, :], 0)
            product = fp8_dot(tl.load(codes + 2 * first_word + column[None, :]), activations)
            scale = load_widened(scales + start // GROUP * ROWS + row, row < ROWS, tl.float32)
            total += product * scale[:, None] * tl.load(x_scales + token * CHUNKS + chunk, live, 0.0)[None, :]
        else:
            word = chunk * WORDS + tl.arange(0, WORDS)[None, :]
            words = tl.load(codes.to(tl.pointer_type(tl.int16)) + first_word + word)
            weights = widen(words, scales, zeros, row, start, ROWS, CODES, GROUP, GROUPS, x.dtype.element_ty)
            activations = tl.load(x + column[:, None], (column < INPUTS)[:, None] & live[None, :], 0.0)
            total = register_dot(weights, activations, total)

    if x_scales is None and GROUPS == 1:
        total *= load_widened(scales + row, row < ROWS, tl.float32)[:, None]
    if row_scales is not None:
        total *= tl.load(row_scales + row)[:, None]
    return total


@triton.jit
def _add_splits(parts, out, SPLITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * ROWS + row
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(SPLITS):
        total += tl.load(parts + split * tl.num_programs(0).to(tl.int64) * ROWS + at, row < ROWS, 0.0)
    tl.store(out + at, total, row < ROWS)
