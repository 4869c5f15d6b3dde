"""Kernels that lay a batch's rows end to end. A program takes one request, and one more takes the padding.

kernels/indexing.py defines what they compute.
"""

import triton
import triton.language as tl

from pdspec.core.config import MASK_BITS
from pdspec.kernels.triton.request_states import slot_of, store_draws, store_rows, unspecialised

_BLOCK = tl.constexpr(256)
_NODES = tl.constexpr(MASK_BITS)


@unspecialised
def lay_out(
    seats, known, guesses, seat_tokens, lengths, page_table, trees, out, root_rows, requests, rows,
    SINK: tl.constexpr, SLOTS: tl.constexpr, PAGE: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    owner, seat, start, end, real = _run(seats, known, guesses, requests, rows, SINK)
    length = tl.load(lengths + seat)
    before_root = tl.load(known + owner) - 1
    tl.store(root_rows + owner, start + before_root, real)

    FIELD: tl.constexpr = (SINK + 1) * NODES  # from one field of Trees to the next
    for first in range(start, end, _BLOCK):
        row = first + tl.arange(0, _BLOCK)
        live = row < end
        offset = tl.where(real, row - start, 0)
        node = tl.maximum(offset - before_root, 0)
        prefix = length + offset - node
        guessed = live & (node > 0)
        tree = trees + seat * NODES + node
        token = tl.load(seat_tokens + seat * SLOTS + prefix, live)
        token = tl.where(guessed, tl.load(tree, guessed), token)
        position = prefix + tl.load(tree + 2 * FIELD, guessed, 0)
        mask = tl.load(tree + 3 * FIELD, guessed, 1)
        slot = slot_of(page_table, seat, length + offset, live, SLOTS, PAGE)
        store_rows(out + row, rows, token, position, slot, seat, prefix, mask, live)


@unspecialised
def lay_out_nodes(
    seats, known, guesses, masked, root_rows, positions, lengths, seat_settings, seat_seeds,
    out, settings, seeds, drawn, places, roots, requests, nodes, width, SINK: tl.constexpr,
):  # fmt: skip
    owner, seat, start, end, real = _run(seats, None, guesses, requests, nodes, SINK)
    tl.store(roots + owner, tl.load(lengths + seat) + tl.load(known + owner) - 1, real)
    node = tl.arange(0, _NODES)
    tl.store(places + owner * width + node, tl.minimum(start + node, nodes - 1), real & (node < width))

    for first in range(start, end, _NODES):
        place = first + node
        live = place < end
        number = tl.where(real, place - start, 0)
        row = tl.load(root_rows + owner) + number
        tl.store(out + place, row, live)
        tl.store(out + nodes + place, seat, live)
        tl.store(out + 2 * nodes + place, number, live)
        tl.store(out + 3 * nodes + place, tl.load(masked + owner), live)
        position = tl.load(positions + row, live) + 1
        store_draws(seat_settings, seat_seeds, seat, settings, seeds, drawn, place, position, live, True)


@unspecialised
def lay_out_absorbed(
    seats, known, paths, depths, root_rows, seat_tokens, lengths, page_table, out, target_rows, last_rows,
    requests, rows, width, SINK: tl.constexpr, SLOTS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    owner, seat, start, end, real = _run(seats, known, depths, requests, rows, SINK)
    tl.store(last_rows + owner, end - 1, real)
    before_root = tl.load(known + owner) - 1
    first_position = tl.load(lengths + seat) - (before_root + 1 + tl.load(depths + owner))

    for first in range(start, end, _BLOCK):
        row = first + tl.arange(0, _BLOCK)
        live = row < end
        offset = tl.where(real, row - start, 0)
        position = tl.maximum(first_position + offset, 0)
        past_root = offset - before_root
        node = tl.load(paths + owner * width + tl.maximum(past_root, 0), live)
        tl.store(target_rows + row, tl.load(root_rows + owner) + tl.minimum(past_root, 0) + node, live)
        token = tl.load(seat_tokens + seat * SLOTS + position + 1, live)
        slot = slot_of(page_table, seat, position, live, SLOTS, PAGE)
        store_rows(out + row, rows, token, position, slot, seat, position, 1, live)


@triton.jit
def _run(seats, some, more, requests, rows, SINK: tl.constexpr):
    """This program's request, seat, first row and end row, and whether it is a request rather than the padding.

    A request has `some` rows, or one where that is None, and `more`. The padding reads the last request's entry.
    """
    program = tl.program_id(0)
    real = program < requests
    start = 0
    end = 0
    for first in range(0, tl.minimum(program + 1, requests), _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        live = (request <= program) & (request < requests)
        counts = tl.load(more + request, live, 0).to(tl.int32)
        if some is None:
            counts += live.to(tl.int32)
        else:
            counts += tl.load(some + request, live, 0).to(tl.int32)
        start += tl.sum(tl.where(request < program, counts, 0), 0)
        end += tl.sum(counts, 0)
    owner = tl.minimum(program, requests - 1)
    seat = tl.where(real, tl.load(seats + owner), SINK)
    return owner, seat, start, tl.where(real, tl.minimum(end, rows), rows), real
