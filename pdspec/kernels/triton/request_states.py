"""Kernels that take one request to a program, and read or write its state. kernels/indexing.py defines them."""

import inspect

import triton
import triton.language as tl

from pdspec.core.config import MASK_BITS
from pdspec.core.step import BROKEN
from pdspec.kernels.indexing import PROB_UNIT

_NODES = tl.constexpr(MASK_BITS)
_BROKEN = tl.constexpr(BROKEN)
_PROB_UNIT = tl.constexpr(PROB_UNIT)
_LEAST_FLOAT = tl.constexpr(-float.fromhex("0x1.fffffep127"))


def unspecialised(function):
    """Compiles once for a model, whatever a step's sizes are and wherever its tensors start."""
    variables = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=variables)


@unspecialised
def commit(
    req_indices, sampling, node_places, roots, paths, depths, samples, peaks, request_tokens, lengths, page_table,
    places, tokens, results, sources, destinations, width, SLOTS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Padding requests share a request index, so no program reads the tokens or lengths that another may write."""
    request = tl.program_id(0)
    req_index = tl.load(req_indices + request)
    root = tl.load(roots + request)
    accepted = tl.load(depths + request)
    depth = tl.arange(0, _NODES)
    live = depth < width

    node = tl.load(paths + request * width + depth, live)
    place = tl.load(node_places + request * width + node, live)
    token = tl.load(samples + place, live)
    tl.store(places + request * width + depth, place, live)
    tl.store(tokens + request * width + depth, token, live)
    tl.store(request_tokens + req_index * SLOTS + root + 1 + depth, token, live & (tl.load(sampling + request) > 0))
    tl.store(lengths + req_index, root + 1 + accepted)

    finite = tl.abs(tl.load(peaks + place, live).to(tl.float32)) < float("inf")
    result = results + request * (1 + width)
    tl.store(result, accepted)
    tl.store(result + 1 + depth, tl.where(finite, token, _BROKEN), live)

    moved = live & (depth > 0)
    copy = request * (width - 1) + depth - 1
    source = root + tl.where(depth <= accepted, node, depth)
    tl.store(sources + copy, slot_of(page_table, req_index, source, moved, SLOTS, PAGE), moved)
    tl.store(destinations + copy, slot_of(page_table, req_index, root + depth, moved, SLOTS, PAGE), moved)


@unspecialised
def last_pages(req_indices, lengths, page_table, pages, SLOTS: tl.constexpr, PAGE: tl.constexpr):
    req_index = tl.load(req_indices + tl.program_id(0))
    last = tl.maximum(tl.load(lengths + req_index) - 1, 0)
    tl.store(pages + tl.program_id(0), slot_of(page_table, req_index, last, None, SLOTS, PAGE) // PAGE)


@unspecialised
def root_beam(
    req_indices,
    lengths,
    request_settings,
    request_seeds,
    zeros,
    scores,
    settings,
    seeds,
    positions,
    FILTERS: tl.constexpr,
):
    request = tl.program_id(0)
    req_index = tl.load(req_indices + request)
    tl.store(zeros + request, 0)
    tl.store(scores + request, 0.0)
    position = tl.load(lengths + req_index) + 1
    store_sampling_params(
        request_settings, request_seeds, req_index, settings, seeds, positions, request, position, None, FILTERS
    )


@unspecialised
def children(beam_numbers, beam_scores, logprobs, scores, parents, K: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes one node of the beam."""
    node = tl.program_id(0)
    child = node * K + tl.arange(0, BLOCK)
    live = child < (node + 1) * K
    logprob = tl.load(logprobs + child, live)
    logprob = tl.where(logprob != logprob, -float("inf"), tl.clamp(logprob, _LEAST_FLOAT, 0.0))
    tl.store(scores + child, tl.load(beam_scores + node) + logprob, live)
    tl.store(parents + child, tl.load(beam_numbers + node), live)


@unspecialised
def follow(
    req_indices, beam_masks, level_tokens, columns, lengths, page_table, request_settings, request_seeds,
    out, numbers, parents, settings, seeds, positions, beam_width, first_number, depth, draft_slots_ahead,
    K: tl.constexpr, FILTERS: tl.constexpr, SLOTS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    req_index = tl.load(req_indices + request)
    length = tl.load(lengths + req_index)
    node = tl.arange(0, _NODES)
    live = node < K
    index = request * K + node

    column = tl.load(columns + index, live)
    parent = request * beam_width + column // K
    tl.store(numbers + index, first_number + column, live)
    tl.store(parents + index, parent, live)

    scratch = tl.where(live, (depth - 1) * K + node, 0).to(tl.int64)
    mask = tl.load(beam_masks + parent, live) | tl.full([_NODES], 1, tl.int64) << scratch
    token = tl.load(level_tokens + request * beam_width * K + column, live)
    prefix = length + draft_slots_ahead
    slot = slot_of(page_table, req_index, prefix + scratch, live, SLOTS, PAGE)
    store_tokens(out + index, tl.num_programs(0) * K, token, prefix + depth - 1, slot, req_index, prefix, mask, live)
    store_sampling_params(
        request_settings, request_seeds, req_index, settings, seeds, positions, index, length + depth + 1, live, FILTERS
    )


@unspecialised
def store_trees(
    req_indices, tokens, parents, depths, masks, accept_probs, trees, packed, drafting, width, prob_stride,
    PADDING_INDEX: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    node = tl.arange(0, _NODES)
    at = request * width + node
    live = (node < width) & (request < drafting)
    token = tl.load(tokens + at, live, 0)
    parent = tl.load(parents + at, live, 0)
    accept_prob = tl.load(accept_probs + request * prob_stride + node - 1, live & (node > 0), 0.0)

    FIELD: tl.constexpr = (PADDING_INDEX + 1) * NODES  # from one field of Trees to the next
    tree = trees + tl.load(req_indices + request, request < drafting, 0) * NODES + node
    tl.store(tree, token, live)
    tl.store(tree + FIELD, parent, live)
    tl.store(tree + 2 * FIELD, tl.load(depths + at, live), live)
    tl.store(tree + 3 * FIELD, tl.load(masks + at, live), live)

    num_draft_tokens = width - 1
    entry = packed + request * 3 * num_draft_tokens + node - 1
    is_draft = (node > 0) & (node < width)
    tl.store(entry, token, is_draft)
    tl.store(entry + num_draft_tokens, parent, is_draft)
    tl.store(entry + 2 * num_draft_tokens, (accept_prob * _PROB_UNIT).to(tl.int64), is_draft)


@triton.jit
def slot_of(page_table, req_index, index, live, SLOTS: tl.constexpr, PAGE: tl.constexpr):
    """Where the request's slot number `index` lies in the pool."""
    PAGES: tl.constexpr = (SLOTS + PAGE - 1) // PAGE
    page = tl.load(page_table + req_index * PAGES + index // PAGE, live)
    return page.to(tl.int64) * PAGE + index % PAGE


@triton.jit
def store_tokens(entry, num_tokens, token, position, slot, req_index, prefix, mask, live):
    """`entry` points into the first of the tensors of a ForwardBatch, which lie `num_tokens` apart."""
    tl.store(entry, token, live)
    tl.store(entry + num_tokens, position, live)
    tl.store(entry + 2 * num_tokens, slot, live)
    tl.store(entry + 3 * num_tokens, req_index, live)
    tl.store(entry + 4 * num_tokens, prefix, live)
    tl.store(entry + 5 * num_tokens, mask, live)


@triton.jit
def store_sampling_params(
    request_settings, request_seeds, req_index, settings, seeds, positions, index, position, live, FILTERS: tl.constexpr
):
    source = request_settings + 4 * req_index
    target = settings + 4 * index
    tl.store(target, tl.load(source), live)
    tl.store(target + 1, tl.load(source + 1) if FILTERS else 0.0, live)
    tl.store(target + 2, tl.load(source + 2) if FILTERS else 1.0, live)
    tl.store(target + 3, tl.load(source + 3) if FILTERS else 0.0, live)
    tl.store(seeds + index, tl.load(request_seeds + req_index), live)
    tl.store(positions + index, position, live)
