"""Each request's logit bias, penalties, token masks and number of top logprobs, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pdspec.core.request import MAX_TOP_LOGPROBS, Logprob
from pdspec.core.step import Ints, NewRequest
from pdspec.device.batch import LogitsProcessors, Trees
from pdspec.device.copies import upload
from pdspec.device.memory import sparse_zeros
from pdspec.device.request_states import RequestStates
from pdspec.sampling.matcher import mask_bytes

# For each token: its own logprob, the top logprobs, and then the top tokens.
LOGPROB_COLUMNS = 1 + 2 * MAX_TOP_LOGPROBS

# `counts` holds both facts that penalties need: its low bit says that a token is in the prompt, and
# the rest, how often it has been generated.
_IN_PROMPT = 1
_GENERATED = 2


class LogitsProcessorState:
    """Tables by request index. See device.batch.LogitsProcessors for what they hold."""

    def __init__(self, states: RequestStates, vocab_size: int) -> None:
        _, max_requests, max_nodes = states.trees.shape
        device = states.device
        mask_words = mask_bytes(vocab_size) // 4
        # Each row is a `wanted` of Kernels.gather_logprobs.
        self.logprobs = torch.tensor([-1.0, 1.0], device=device).repeat(max_requests, 1)
        self._states = states
        # Below this length a request's masks apply, even without a grammar.
        self._min_lengths = torch.zeros(max_requests, dtype=torch.int64, device=device)
        self._penalties = torch.zeros(max_requests, 4, device=device)
        self._biases = sparse_zeros(max_requests, vocab_size, dtype=torch.float32, device=device)
        self._counts = sparse_zeros(max_requests, vocab_size, dtype=torch.int32, device=device)
        self._masks = sparse_zeros(max_requests, max_nodes, mask_words, dtype=torch.int32, device=device)

    def add_request(self, new_request: NewRequest) -> None:
        """Call it after RequestStates has the request's tokens."""
        req_index = new_request.req_index
        sampling = new_request.sampling
        device = self._states.device
        penalties = [sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty]
        self._penalties[req_index] = upload([sampling.penalised, *penalties], device, torch.float32)
        self.logprobs[req_index] = upload([sampling.logprobs, sampling.logprob_temperature], device, torch.float32)
        if sampling.penalised:
            self._count_given_tokens(new_request)
            bias_tokens = upload(sampling.bias_tokens, device)
            bias_values = upload(sampling.bias_values, device, torch.float32)
            self._biases[req_index].zero_().scatter_(0, bias_tokens, bias_values)
        self._hold_back_stops(new_request)

    def mask(self, req_indices: Ints, nodes: Ints, bits: bytes) -> None:
        """Each request has masks for the first `nodes` of its tree, end to end in `bits`."""
        if not bits:
            return
        device = self._states.device
        starts = nodes.cumsum() - nodes
        node_numbers = np.arange(nodes.sum()) - starts.repeat(nodes)
        places = upload(np.array([req_indices.repeat(nodes), node_numbers]), device)  # [2, masks]
        words = np.frombuffer(bits, np.int32).reshape(-1, self._masks.shape[2])  # [masks, words]
        self._masks[places[0], places[1]] = upload(words, device, torch.int32)

    def processors(self, req_indices: Tensor, nodes: Tensor, masked: Tensor, positions: Tensor) -> LogitsProcessors:
        """All are int64 [tokens]. `positions` are those of the tokens being sampled."""
        too_short = positions < self._min_lengths[req_indices]
        trees = Trees(*self._states.trees)
        return LogitsProcessors(
            req_indices=req_indices,
            nodes=nodes,
            masked=masked | too_short,
            penalties=self._penalties,
            biases=self._biases,
            counts=self._counts,
            masks=self._masks,
            tree_tokens=trees.tokens,
            tree_masks=trees.masks,
        )

    def count(self, req_indices: Tensor, tokens: Tensor, num_new: Tensor) -> None:
        """Counts as generated each request's first `num_new` of `tokens`, which is [requests, nodes]."""
        is_new = torch.arange(tokens.shape[1], device=tokens.device) < num_new[:, None]
        vocab_size = self._counts.shape[1]
        places = req_indices[:, None] * vocab_size + tokens  # [requests, nodes]
        self._counts.view(-1).scatter_add_(0, places.flatten(), _GENERATED * is_new.flatten().int())

    def _count_given_tokens(self, new_request: NewRequest) -> None:
        tokens = self._states.tokens[new_request.req_index, : len(new_request.tokens)].long()
        prompt = tokens[: new_request.prompt_len]
        generated = tokens[new_request.prompt_len :]
        counts = self._counts[new_request.req_index].zero_()  # [vocabulary]
        counts.index_fill_(0, prompt, _IN_PROMPT)
        counts.scatter_add_(0, generated, torch.full_like(generated, _GENERATED, dtype=torch.int32))

    def _hold_back_stops(self, new_request: NewRequest) -> None:
        """min_new_tokens needs only a length and one fixed mask, so the host has no part in it after this.

        A grammar's masks see to it themselves.
        """
        req_index = new_request.req_index
        sampling = new_request.sampling
        stops = set(sampling.stop_token_ids)
        vocab_size = self._biases.shape[1]
        if not sampling.min_new_tokens or sampling.grammar or not 0 < len(stops) < vocab_size:
            self._min_lengths[req_index].fill_(0)
            return
        self._min_lengths[req_index].fill_(new_request.prompt_len + sampling.min_new_tokens)
        allowed = np.ones(32 * self._masks.shape[2], bool)
        allowed[list(stops)] = False
        words = np.packbits(allowed, bitorder="little").view(np.int32)
        self._masks[req_index] = upload(words, self._states.device, torch.int32)


def unpack_logprobs(packed: Tensor, num_top_logprobs: int) -> Sequence[Logprob]:
    """From the [tokens, LOGPROB_COLUMNS] that Kernels.gather_logprobs gives, on the host."""
    logprobs = []
    for columns in packed.tolist():
        top_logprobs = columns[1 : 1 + num_top_logprobs]
        top_tokens = columns[1 + MAX_TOP_LOGPROBS : 1 + MAX_TOP_LOGPROBS + num_top_logprobs]
        logprobs.append(Logprob(columns[0], tuple(map(int, top_tokens)), tuple(top_logprobs)))
    return logprobs
