"""Each seat's bias, penalties, masks and wish for logprobs, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdspec.core.request import MOST_ALTERNATIVES, Score
from pdspec.core.step import Ints, Seating
from pdspec.device.copies import upload
from pdspec.device.memory import sparse_zeros
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Rules, Trees

SCORE_COLUMNS = 1 + 2 * MOST_ALTERNATIVES


class SeatOptions:
    """See kernels.interface.Rules for what the tables hold."""

    def __init__(self, seats: Seats, vocab_size: int) -> None:
        (_, count, nodes), device = seats.trees.shape, seats.device
        self.logprobs = torch.full((count,), -1, device=device)
        self._seats = seats
        self._min_lengths = torch.zeros(count, dtype=torch.int64, device=device)  # below which the seat's masks apply
        self._penalties = torch.zeros(count, 4, device=device)
        self._biases = sparse_zeros(count, vocab_size, dtype=torch.float32, device=device)
        self._counts = sparse_zeros(count, vocab_size, dtype=torch.int32, device=device)
        self._masks = sparse_zeros(count, nodes, -(-vocab_size // 32), dtype=torch.int32, device=device)

    def seat(self, seating: Seating) -> None:
        """After the seat has its tokens."""
        seat, sampling, device = seating.seat, seating.sampling, self._seats.device
        penalties = [sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty]
        self._penalties[seat] = upload([sampling.penalised, *penalties], device, torch.float32)
        self.logprobs[seat].fill_(sampling.logprobs)
        if sampling.penalised:
            tokens = self._seats.tokens[seat, : len(seating.tokens)].long()
            prompt, answer = tokens[: seating.prompt_len], tokens[seating.prompt_len :]
            counts = self._counts[seat].zero_().index_fill_(0, prompt, 1)
            counts.scatter_add_(0, answer, torch.full_like(answer, 2, dtype=torch.int32))
            values = upload(sampling.bias_values, device, torch.float32)
            self._biases[seat].zero_().scatter_(0, upload(sampling.bias_tokens, device), values)
        self._hold_back_stops(seating)

    def mask(self, seats: Ints, nodes: Ints, bits: bytes) -> None:
        """Each of `seats` has masks for its first `nodes`, end to end in `bits`."""
        if not bits:
            return
        device = self._seats.device
        starts = nodes.cumsum() - nodes
        node_numbers = np.arange(nodes.sum()) - starts.repeat(nodes)
        places = upload(np.array([seats.repeat(nodes), node_numbers]), device)
        words = np.frombuffer(bits, np.int32).reshape(-1, self._masks.shape[2])
        self._masks[places[0], places[1]] = upload(words, device, torch.int32)

    def _hold_back_stops(self, seating: Seating) -> None:
        """min_new_tokens needs only a position and one fixed mask, so the host has no part in it after this.

        A grammar's masks see to it themselves.
        """
        sampling = seating.sampling
        stops = set(sampling.stop_token_ids)
        applies = sampling.min_new_tokens and not sampling.grammar and 0 < len(stops) < self._biases.shape[1]
        self._min_lengths[seating.seat].fill_(seating.prompt_len + sampling.min_new_tokens if applies else 0)
        if applies:
            allowed = np.ones(32 * self._masks.shape[2], bool)
            allowed[list(stops)] = False
            words = np.packbits(allowed, bitorder="little").view(np.int32)
            self._masks[seating.seat] = upload(words, self._seats.device, torch.int32)

    def rules(self, seats: Tensor, nodes: Tensor, masked: Tensor, positions: Tensor) -> Rules:
        """All are int64 [rows]. `positions` are those of the tokens being drawn."""
        masked = masked | (positions < self._min_lengths[seats])
        trees = Trees(*self._seats.trees)
        tables = self._penalties, self._biases, self._counts, self._masks, trees.tokens, trees.masks
        return Rules(seats, nodes, masked, *tables)

    def count(self, seats: Tensor, tokens: Tensor, new: Tensor) -> None:
        """Adds each request's first `new` tokens to its answer."""
        counted = torch.arange(tokens.shape[1], device=tokens.device) < new[:, None]
        places = seats[:, None] * self._counts.shape[1] + tokens
        self._counts.view(-1).scatter_add_(0, places.flatten(), 2 * counted.flatten().int())


def unpack_scores(rows: Tensor, alternatives: int) -> Sequence[Score]:
    """From the rows that Kernels.score gives, on the host."""
    top = slice(1, 1 + alternatives), slice(1 + MOST_ALTERNATIVES, 1 + MOST_ALTERNATIVES + alternatives)
    return [Score(row[0], tuple(map(int, row[top[1]])), tuple(row[top[0]])) for row in rows.tolist()]
