"""Kernels that lay a batch's tokens end to end. A program takes one request, and one more takes the padding.

kernels/indexing.py defines what they compute.
"""

import triton
import triton.language as tl

from pdspec.core.config import MASK_BITS
from pdspec.kernels.triton.request_states import slot_of, store_sampling_params, store_tokens, unspecialised

_BLOCK = tl.constexpr(256)
_NODES = tl.constexpr(MASK_BITS)


@unspecialised
def lay_out(
    req_indices, num_scheduled_tokens, num_draft_tokens, request_tokens, lengths, page_table, trees,
    out, root_indices, requests, num_tokens,
    PADDING_INDEX: tl.constexpr, SLOTS: tl.constexpr, PAGE: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    owner, req_index, start, end, real = _run(
        req_indices, num_scheduled_tokens, num_draft_tokens, requests, num_tokens, PADDING_INDEX
    )
    length = tl.load(lengths + req_index)
    before_root = tl.load(num_scheduled_tokens + owner) - 1
    tl.store(root_indices + owner, start + before_root, real)

    FIELD: tl.constexpr = (PADDING_INDEX + 1) * NODES  # from one field of Trees to the next
    for first in range(start, end, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        live = index < end
        offset = tl.where(real, index - start, 0)
        node = tl.maximum(offset - before_root, 0)
        prefix = length + offset - node
        drafted = live & (node > 0)
        tree = trees + req_index * NODES + node
        token = tl.load(request_tokens + req_index * SLOTS + prefix, live)
        token = tl.where(drafted, tl.load(tree, drafted), token)
        position = prefix + tl.load(tree + 2 * FIELD, drafted, 0)
        mask = tl.load(tree + 3 * FIELD, drafted, 1)
        slot = slot_of(page_table, req_index, length + offset, live, SLOTS, PAGE)
        store_tokens(out + index, num_tokens, token, position, slot, req_index, prefix, mask, live)


@unspecialised
def lay_out_nodes(
    req_indices, num_scheduled_tokens, num_draft_tokens, masked, root_indices, positions,
    lengths, request_settings, request_seeds,
    out, settings, seeds, sample_positions, places, roots, requests, nodes, width, PADDING_INDEX: tl.constexpr,
):  # fmt: skip
    owner, req_index, start, end, real = _run(req_indices, None, num_draft_tokens, requests, nodes, PADDING_INDEX)
    tl.store(roots + owner, tl.load(lengths + req_index) + tl.load(num_scheduled_tokens + owner) - 1, real)
    node = tl.arange(0, _NODES)
    tl.store(places + owner * width + node, tl.minimum(start + node, nodes - 1), real & (node < width))

    for first in range(start, end, _NODES):
        place = first + node
        live = place < end
        number = tl.where(real, place - start, 0)
        index = tl.load(root_indices + owner) + number
        tl.store(out + place, index, live)
        tl.store(out + nodes + place, req_index, live)
        tl.store(out + 2 * nodes + place, number, live)
        tl.store(out + 3 * nodes + place, tl.load(masked + owner), live)
        position = tl.load(positions + index, live) + 1
        store_sampling_params(
            request_settings, request_seeds, req_index, settings, seeds, sample_positions, place, position, live, True
        )


@unspecialised
def lay_out_draft_extend(
    req_indices, num_scheduled_tokens, paths, depths, root_indices, request_tokens, lengths, page_table,
    out, target_indices, last_indices, requests, num_tokens, width,
    PADDING_INDEX: tl.constexpr, SLOTS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    owner, req_index, start, end, real = _run(
        req_indices, num_scheduled_tokens, depths, requests, num_tokens, PADDING_INDEX
    )
    tl.store(last_indices + owner, end - 1, real)
    before_root = tl.load(num_scheduled_tokens + owner) - 1
    first_position = tl.load(lengths + req_index) - (before_root + 1 + tl.load(depths + owner))

    for first in range(start, end, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        live = index < end
        offset = tl.where(real, index - start, 0)
        position = tl.maximum(first_position + offset, 0)
        past_root = offset - before_root
        node = tl.load(paths + owner * width + tl.maximum(past_root, 0), live)
        tl.store(target_indices + index, tl.load(root_indices + owner) + tl.minimum(past_root, 0) + node, live)
        token = tl.load(request_tokens + req_index * SLOTS + position + 1, live)
        slot = slot_of(page_table, req_index, position, live, SLOTS, PAGE)
        store_tokens(out + index, num_tokens, token, position, slot, req_index, position, 1, live)


@triton.jit
def _run(req_indices, some, more, requests, num_tokens, PADDING_INDEX: tl.constexpr):
    """This program's entry, request index, range of tokens, and whether it is a request rather than the padding.

    A request has `some` tokens, or one where that is None, and `more`. The padding reads the last request's entry.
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
    req_index = tl.where(real, tl.load(req_indices + owner), PADDING_INDEX)
    return owner, req_index, start, tl.where(real, tl.minimum(end, num_tokens), num_tokens), real
