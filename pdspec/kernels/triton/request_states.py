"""Kernels that take one request to a program, and read or write its seat. kernels/indexing.py defines them."""

import inspect

import triton
import triton.language as tl

from pdspec.core.config import MASK_BITS
from pdspec.core.step import BROKEN
from pdspec.kernels.indexing import CHANCE_UNIT

_NODES = tl.constexpr(MASK_BITS)
_BROKEN = tl.constexpr(BROKEN)
_CHANCE_UNIT = tl.constexpr(CHANCE_UNIT)
_LEAST_FLOAT = tl.constexpr(-float.fromhex("0x1.fffffep127"))


def unspecialised(function):
    """Compiles once for a model, whatever a step's sizes are and wherever its tensors start."""
    variables = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=variables)


@unspecialised
def commit(
    seats, sampling, node_places, roots, paths, depths, samples, peaks, seat_tokens, lengths, page_table,
    places, tokens, results, sources, destinations, width, SLOTS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Padding requests share a seat, so no program reads the tokens or lengths that another may write."""
    request = tl.program_id(0)
    seat = tl.load(seats + request)
    root = tl.load(roots + request)
    accepted = tl.load(depths + request)
    depth = tl.arange(0, _NODES)
    live = depth < width

    node = tl.load(paths + request * width + depth, live)
    place = tl.load(node_places + request * width + node, live)
    token = tl.load(samples + place, live)
    tl.store(places + request * width + depth, place, live)
    tl.store(tokens + request * width + depth, token, live)
    tl.store(seat_tokens + seat * SLOTS + root + 1 + depth, token, live & (tl.load(sampling + request) > 0))
    tl.store(lengths + seat, root + 1 + accepted)

    sound = tl.abs(tl.load(peaks + place, live).to(tl.float32)) < float("inf")
    result = results + request * (1 + width)
    tl.store(result, accepted)
    tl.store(result + 1 + depth, tl.where(sound, token, _BROKEN), live)

    moved = live & (depth > 0)
    copy = request * (width - 1) + depth - 1
    source = root + tl.where(depth <= accepted, node, depth)
    tl.store(sources + copy, slot_of(page_table, seat, source, moved, SLOTS, PAGE), moved)
    tl.store(destinations + copy, slot_of(page_table, seat, root + depth, moved, SLOTS, PAGE), moved)


@unspecialised
def last_pages(seats, lengths, page_table, pages, SLOTS: tl.constexpr, PAGE: tl.constexpr):
    seat = tl.load(seats + tl.program_id(0))
    last = tl.maximum(tl.load(lengths + seat) - 1, 0)
    tl.store(pages + tl.program_id(0), slot_of(page_table, seat, last, None, SLOTS, PAGE) // PAGE)


@unspecialised
def root_beam(seats, lengths, seat_settings, seat_seeds, zeros, scores, settings, seeds, drawn, FILTERS: tl.constexpr):
    request = tl.program_id(0)
    seat = tl.load(seats + request)
    tl.store(zeros + request, 0)
    tl.store(scores + request, 0.0)
    position = tl.load(lengths + seat) + 1
    store_draws(seat_settings, seat_seeds, seat, settings, seeds, drawn, request, position, None, FILTERS)


@unspecialised
def children(beam_numbers, beam_scores, gains, scores, parents, K: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes one node of the beam."""
    node = tl.program_id(0)
    child = node * K + tl.arange(0, BLOCK)
    live = child < (node + 1) * K
    gain = tl.load(gains + child, live)
    gain = tl.where(gain != gain, -float("inf"), tl.clamp(gain, _LEAST_FLOAT, 0.0))
    tl.store(scores + child, tl.load(beam_scores + node) + gain, live)
    tl.store(parents + child, tl.load(beam_numbers + node), live)


@unspecialised
def follow(
    seats, beam_masks, level_tokens, columns, lengths, page_table, seat_settings, seat_seeds,
    out, numbers, parents, settings, seeds, drawn, beam_width, first_number, depth, lead,
    K: tl.constexpr, FILTERS: tl.constexpr, SLOTS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    seat = tl.load(seats + request)
    length = tl.load(lengths + seat)
    node = tl.arange(0, _NODES)
    live = node < K
    row = request * K + node

    column = tl.load(columns + row, live)
    parent = request * beam_width + column // K
    tl.store(numbers + row, first_number + column, live)
    tl.store(parents + row, parent, live)

    scratch = tl.where(live, (depth - 1) * K + node, 0).to(tl.int64)
    mask = tl.load(beam_masks + parent, live) | tl.full([_NODES], 1, tl.int64) << scratch
    token = tl.load(level_tokens + request * beam_width * K + column, live)
    prefix = length + lead
    slot = slot_of(page_table, seat, prefix + scratch, live, SLOTS, PAGE)
    store_rows(out + row, tl.num_programs(0) * K, token, prefix + depth - 1, slot, seat, prefix, mask, live)
    store_draws(seat_settings, seat_seeds, seat, settings, seeds, drawn, row, length + depth + 1, live, FILTERS)


@unspecialised
def store_trees(
    seats, tokens, parents, depths, masks, chances, trees, packed, drafting, width, chance_stride,
    SINK: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    node = tl.arange(0, _NODES)
    at = request * width + node
    live = (node < width) & (request < drafting)
    token = tl.load(tokens + at, live, 0)
    parent = tl.load(parents + at, live, 0)
    chance = tl.load(chances + request * chance_stride + node - 1, live & (node > 0), 0.0)

    FIELD: tl.constexpr = (SINK + 1) * NODES  # from one field of Trees to the next
    tree = trees + tl.load(seats + request, request < drafting, 0) * NODES + node
    tl.store(tree, token, live)
    tl.store(tree + FIELD, parent, live)
    tl.store(tree + 2 * FIELD, tl.load(depths + at, live), live)
    tl.store(tree + 3 * FIELD, tl.load(masks + at, live), live)

    guesses = width - 1
    entry = packed + request * 3 * guesses + node - 1
    is_guess = (node > 0) & (node < width)
    tl.store(entry, token, is_guess)
    tl.store(entry + guesses, parent, is_guess)
    tl.store(entry + 2 * guesses, (chance * _CHANCE_UNIT).to(tl.int64), is_guess)


@triton.jit
def slot_of(page_table, seat, index, live, SLOTS: tl.constexpr, PAGE: tl.constexpr):
    """Where the seat's slot number `index` lies in the pool."""
    PAGES: tl.constexpr = (SLOTS + PAGE - 1) // PAGE
    page = tl.load(page_table + seat * PAGES + index // PAGE, live)
    return page.to(tl.int64) * PAGE + index % PAGE


@triton.jit
def store_rows(entry, rows, token, position, slot, seat, prefix, mask, live):
    """`entry` points into the first of the tensors of Rows, which lie `rows` apart."""
    tl.store(entry, token, live)
    tl.store(entry + rows, position, live)
    tl.store(entry + 2 * rows, slot, live)
    tl.store(entry + 3 * rows, seat, live)
    tl.store(entry + 4 * rows, prefix, live)
    tl.store(entry + 5 * rows, mask, live)


@triton.jit
def store_draws(
    seat_settings, seat_seeds, seat, settings, seeds, positions, row, position, live, FILTERS: tl.constexpr
):
    source = seat_settings + 4 * seat
    target = settings + 4 * row
    tl.store(target, tl.load(source), live)
    tl.store(target + 1, tl.load(source + 1) if FILTERS else 0.0, live)
    tl.store(target + 2, tl.load(source + 2) if FILTERS else 1.0, live)
    tl.store(target + 3, tl.load(source + 3) if FILTERS else 0.0, live)
    tl.store(seeds + row, tl.load(seat_seeds + seat), live)
    tl.store(positions + row, position, live)
