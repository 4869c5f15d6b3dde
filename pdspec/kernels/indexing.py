"""A step's index arithmetic: from the seats and a batch's counts to rows, and from the results back to the seats.

This is the reference, and the C++ set uses it as it is. The Triton set has one kernel for each method. Tensors are
int64 unless they hold scores. Rows that a batch does not fill are padding, at position 0 of the sink seat.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.step import BROKEN
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Accepted, Batch, Candidates, Draws, Rows, Trees

CHANCE_UNIT = 1 << 24  # chances are read back as integers, with the tokens


class Nodes(NamedTuple):
    """The roots and guesses of a batch, end to end: the rows that need logits. The first five are [nodes]."""

    rows: Tensor  # in the target's forward pass
    seats: Tensor
    numbers: Tensor  # within the request's tree
    masked: Tensor
    draws: Draws
    places: Tensor  # [requests, width]: where each node of each tree is in the above
    roots: Tensor  # [requests]: each root's position


class Committed(NamedTuple):
    places: Tensor  # [requests, width]: of the accepted path, among the Nodes
    tokens: Tensor  # [requests, width]: sampled along that path
    results: Tensor  # [requests, 1 + width]: the path's depth, then its tokens, or BROKEN where logits were not finite
    sources: Tensor  # [requests, width - 1], like the next: the copies that make the path's KV a plain sequence
    destinations: Tensor


class Absorbed(NamedTuple):
    """An EAGLE head's rows for what the target has verified."""

    rows: Rows
    target_rows: Tensor  # [rows]: whose features each one takes
    last_rows: Tensor  # [requests]


class Beam(NamedTuple):
    """The nodes of one level whose children a drafter ranks next. The first three are [requests, nodes]."""

    numbers: Tensor  # as Candidates
    scores: Tensor
    masks: Tensor  # a bit for the scratch slot of the node, and of each ancestor but the root
    draws: Draws  # for each node's children


class Indexing:
    def __init__(self, seats: Seats) -> None:
        self._seats = seats

    def lay_out(self, batch: Batch, rows: int, width: int) -> tuple[Rows, Tensor]:
        """The target's rows, and the row of each root. With n tokens before the root, node i goes to slot n + i."""
        state = self._seats
        run = state.spread(batch.seats, batch.known + batch.guesses, rows)
        index = state.lengths[run.seats] + run.offsets
        root_rows = run.starts + batch.known - 1
        if width == 1:
            return state.causal_rows(run, state.tokens[run.seats, index], index), root_rows
        node = (run.offsets + 1 - batch.known[run.owners]).clamp(min=0)
        prefixes = index - node
        tree = Trees(*state.trees[:, run.seats, node])
        tokens = torch.where(node > 0, tree.tokens, state.tokens[run.seats, prefixes])
        slots = state.slots(run.seats, index)
        return Rows(tokens, prefixes + tree.depths, slots, run.seats, prefixes, tree.masks, run.runs), root_rows

    def lay_out_nodes(self, batch: Batch, root_rows: Tensor, positions: Tensor, nodes: int, width: int) -> Nodes:
        """`positions` are those of the target's rows."""
        state = self._seats
        run = state.spread(batch.seats, 1 + batch.guesses, nodes)
        rows = root_rows[run.owners] + run.offsets
        draws = state.draws(run.seats, positions[rows] + 1)
        places = (run.starts[:, None] + torch.arange(width, device=state.device)).clamp(max=nodes - 1)
        roots = state.lengths[batch.seats] + batch.known - 1
        return Nodes(rows, run.seats, run.offsets, batch.masked[run.owners], draws, places, roots)

    def commit(self, batch: Batch, nodes: Nodes, accepted: Accepted, samples: Tensor, peaks: Tensor) -> Committed:
        """Writes the seats' new tokens and lengths. `samples` and `peaks`, the highest logits, are by node."""
        state = self._seats
        seats = batch.seats[:, None]
        roots = nodes.roots[:, None]
        places = nodes.places.gather(1, accepted.path)
        tokens = samples[places]
        depth = torch.arange(1, 1 + tokens.shape[1], device=state.device)

        written = seats, roots + depth
        state.tokens[written] = torch.where(batch.samples[:, None] > 0, tokens.int(), state.tokens[written])
        state.lengths[batch.seats] = nodes.roots + 1 + accepted.depth
        sound = peaks[places].abs() < torch.inf
        results = torch.cat([accepted.depth[:, None], torch.where(sound, tokens, BROKEN)], 1)

        if len(depth) == 1:
            return Committed(places, tokens, results, tokens[:, 1:], tokens[:, 1:])
        depth = depth[:-1]
        node = torch.where(depth <= accepted.depth[:, None], accepted.path[:, 1:], depth)
        return Committed(places, tokens, results, state.slots(seats, roots + node), state.slots(seats, roots + depth))

    def lay_out_absorbed(
        self, seats: Tensor, known: Tensor, accepted: Accepted, root_rows: Tensor, rows: int
    ) -> Absorbed:
        """After `commit`: a row for each known row and each accepted guess, with the token that follows it."""
        state = self._seats
        counts = known + accepted.depth
        run = state.spread(seats, counts, rows)
        positions = (state.lengths[run.seats] - counts[run.owners] + run.offsets).clamp(min=0)
        # Counted from the root: known rows lie before it in order, and accepted guesses wherever their nodes were.
        past_root = run.offsets + 1 - known[run.owners]
        node = accepted.path[run.owners, past_root.clamp(min=0)]
        target_rows = root_rows[run.owners] + past_root.clamp(max=0) + node
        draft_rows = state.causal_rows(run, state.tokens[run.seats, positions + 1], positions)
        return Absorbed(draft_rows, target_rows, run.starts + counts - 1)

    def last_pages(self, seats: Tensor) -> Tensor:
        """The page of each seat's last computed token."""
        state = self._seats
        return state.page_table[seats, (state.lengths[seats] - 1).clamp(min=0) // state.page_size].long()

    def root_beam(self, seats: Tensor, k: int) -> Beam:
        """For a drafter that ranks `k` children of each node."""
        zeros = seats.new_zeros(len(seats), 1)
        return Beam(zeros, zeros.float(), zeros, self._draft_draws(seats, self._seats.lengths[seats] + 1, k))

    def children(self, beam: Beam, tokens: Tensor, gains: Tensor) -> Candidates:
        """The next level, from the ranked `tokens` of each node of the beam and their log chances, [nodes, top-k]."""
        requests = len(beam.numbers)
        k = tokens.shape[1]
        gains = gains.nan_to_num(-torch.inf).clamp(max=0).reshape(requests, -1)
        scores = beam.scores.repeat_interleave(k, 1) + gains
        return Candidates(tokens.reshape(requests, -1), scores, beam.numbers.repeat_interleave(k, 1))

    def follow(
        self, seats: Tensor, beam: Beam, level: Candidates, best: tuple[Tensor, Tensor], depth: int, lead: int
    ) -> tuple[Beam, Rows, Tensor]:
        """The next beam, its rows, and the row of each one's parent in `beam`.

        `level` holds the children of `beam`, which lie `depth` below the root, and `best` is Kernels.top of them. The
        rows' KV goes to scratch slots, after the drafter's own, which run `lead` ahead of the target's.
        """
        state = self._seats
        scores, columns = best
        requests, k = columns.shape
        origins = columns // k
        scratch = torch.arange((depth - 1) * k, depth * k, device=state.device)
        masks = beam.masks.gather(1, origins) | 1 << scratch

        row_seats = seats.repeat_interleave(k)
        lengths = state.lengths[row_seats]
        prefixes = lengths + lead
        slots = state.slots(row_seats, prefixes + scratch.repeat(requests))
        tokens = level.tokens.gather(1, columns).flatten()
        rows = Rows(tokens, prefixes + (depth - 1), slots, row_seats, prefixes, masks.flatten(), requests)

        parents = origins + torch.arange(requests, device=state.device)[:, None] * beam.masks.shape[1]
        draws = self._draft_draws(row_seats, lengths + (depth + 1), k)
        return Beam(columns + first_number(depth, k), scores, masks, draws), rows, parents.flatten()

    def store_trees(self, seats: Tensor, trees: Trees, chances: Tensor, requests: int) -> Tensor:
        """Gives the seats their trees. Returns the guesses' tokens, parents and chances, padded to `requests` rows."""
        self._seats.trees[:, seats, : trees.tokens.shape[1]] = torch.stack(trees)
        packed = torch.cat([trees.tokens[:, 1:], trees.parents[:, 1:], (chances * CHANCE_UNIT).long()], 1)
        return functional.pad(packed, (0, 0, 0, requests - len(seats)))

    def _draft_draws(self, seats: Tensor, positions: Tensor, k: int) -> Draws:
        draws = self._seats.draws(seats, positions)
        if not filters_drafts(k):
            _, top_k, top_p, min_p = draws.settings.unbind(1)
            top_k.zero_()
            top_p.fill_(1)
            min_p.zero_()
        return draws


def filters_drafts(k: int) -> bool:
    """Whether top-k, top-p and min-p apply to a drafter that ranks `k` tokens. Neither way changes the answer.

    They make its first choice better, but may drop the target's token from the others. For a tree that evens out.
    """
    return k == 1


def first_number(depth: int, k: int) -> int:
    """Of the candidates at `depth`. The root has k children, and each later level has k for each of k nodes."""
    if depth == 1:
        return 1
    return 1 + k + (depth - 2) * k * k
