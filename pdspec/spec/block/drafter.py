"""Grows trees from one pass over a block. Each depth takes its candidates from one row."""

import json
from abc import abstractmethod
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.cache.caches import Caches
from pdspec.core.config import MASK_BITS, DraftConfig, TreeShape
from pdspec.core.config_reader import ConfigReader
from pdspec.core.draft_needs import ANY_LENGTH, DraftNeeds
from pdspec.core.errors import ConfigError
from pdspec.device.batch import ForwardBatch, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.interface import Kernels
from pdspec.spec.block.config import parse_token_map, read_options
from pdspec.spec.block.network import BlockNetwork
from pdspec.spec.drafter import Draft, Drafter, DraftFiles, Verified
from pdspec.spec.ranking import Ranking
from pdspec.spec.token_map import read_token_map
from pdspec.spec.tree_search import Expand, Level, TreeSearch

_DEFAULT_TOPK = 4
_DEFAULT_NODES = 16


class BlockDraft(Draft):
    network: BlockNetwork

    def __init__(self, files: DraftFiles, algorithm: str) -> None:
        super().__init__(files, algorithm)
        settings = files.settings
        options = read_options(files.raw)
        self.network = network = self.build_network(files, options)
        trained_tokens = parse_token_map(options)
        options.finish()

        block = network.config
        self.identity += (block,)
        if settings.token_map:
            if block.offsets:
                raise ConfigError(
                    "--speculative-token-map is for a full vocabulary, and the draft's d2t reduces its own"
                )
            self._reduce_vocabulary(read_token_map(settings.token_map, settings.source), "--speculative-token-map")
        elif trained_tokens and not block.offsets:
            self._reduce_vocabulary(torch.tensor(trained_tokens), "the draft's token_map")
        elif settings.source.quantization and not block.own_vocab:
            network.copy_head()

        self.config = block.layers
        self.logit_columns = network.output.vocab_size
        self.maps_tokens = block.offsets or network.token_ids is not None
        self.dialect = f"{self.dialect}, {block.layout} layout"
        self.reads = f"the residual entering layers {', '.join(map(str, block.aux_layers))}"
        self.needs = DraftNeeds(
            _choose_tree(settings, block.depth, self.logit_columns),
            scratch_slots=block.block_size,
            context_length=ANY_LENGTH,
            aux_layers=tuple(sorted(set(block.aux_layers))),
        )

    @abstractmethod
    def build_network(self, files: DraftFiles, options: ConfigReader) -> BlockNetwork:
        """Also sets `dialect`, and `identity` to whatever it reads beyond the network's config."""

    def drafter(self, caches: Caches, stored: Tensor | None, states: RequestStates, kernels: Kernels) -> Drafter:
        return BlockDrafter(self, caches, states, kernels)

    def _reduce_vocabulary(self, token_map: Tensor, source: str) -> None:
        self.network.reduce_vocabulary(token_map, source)
        self.identity += (json.dumps(token_map.tolist()),)


def _choose_tree(settings: DraftConfig, depth: int, vocab_size: int) -> TreeShape:
    """By default a tree is as deep as the block, as far as a tree mask allows."""
    given = settings.tree
    topk = min(_DEFAULT_TOPK, vocab_size) if "topk" in settings.unset else given.topk
    steps = min(depth, 1 + MASK_BITS // topk) if "steps" in settings.unset else given.steps
    if "topk" in settings.unset:
        topk = min(topk, MASK_BITS // max(steps - 1, 1))
    if steps > depth:
        raise ConfigError(f"--speculative-num-steps is {steps}, but the draft's block_size gives {depth} draft tokens")
    if topk > vocab_size:
        raise ConfigError(f"--speculative-eagle-topk is {topk}, but the draft has {vocab_size} tokens")
    nodes = min(max(_DEFAULT_NODES, 2 * (1 + steps)), MASK_BITS) if "nodes" in settings.unset else given.nodes
    return TreeShape(steps, topk, nodes)


class BlockDrafter:
    """Its KV and the newest token are all that it drafts from, so it has no last hidden state."""

    def __init__(self, draft: BlockDraft, caches: Caches, states: RequestStates, kernels: Kernels) -> None:
        assert draft.needs.tree
        self.shape = draft.needs.tree
        self._network = network = draft.network
        self._states = states
        self._rank = Ranking(kernels, self.shape.topk, network.token_ids, draft.image_placeholder)
        self._indexing = kernels.indexing(states)
        self._search = TreeSearch(draft.needs, states, kernels)
        self._extend_pass = caches.bind(network.extend)
        self._block_pass = (
            caches.bind(network.run_blocks) if network.replays else partial(network.run_blocks, caches=caches)
        )
        # Of the target's outputs. The first is its last hidden state.
        self._inputs = [1 + draft.needs.aux_layers.index(layer) for layer in network.config.aux_layers]
        self._no_hidden = torch.empty(states.padding_index + 1, 0, device=states.device)

        self._rows = torch.arange(network.config.block_size, device=states.device)
        self._causal_masks = torch.tensor([2 ** (row + 1) - 1 for row in range(len(self._rows))], device=states.device)

    def add_request(self, req_index: int, draft_computed: int) -> None:
        """Its KV is always level with the target's."""

    def extend(self, verified: Verified, num_tokens: int) -> Tensor:
        batch = verified.plain_batch
        inputs = [verified.outputs[index] for index in self._inputs]
        if not batch:
            batch, target_indices, _ = self._indexing.lay_out_draft_extend(
                verified.req_indices,
                verified.num_scheduled_tokens,
                verified.accepted,
                verified.root_indices,
                num_tokens,
            )
            inputs = [states.index_select(0, target_indices) for states in inputs]
        self._extend_pass(batch, *inputs)
        return self._no_hidden

    def store(self, req_indices: Tensor, last_hidden: Tensor) -> None:
        pass

    def resume(self, req_indices: Tensor, num_tokens: int) -> Tensor:
        return self._no_hidden

    def propose(self, req_indices: Tensor, last_hidden: Tensor, steps: int) -> tuple[Trees, Tensor]:
        states = self._states
        network = self._network
        lengths = states.lengths[req_indices]
        anchors = states.tokens[req_indices, lengths].long()
        (hidden,) = self._block_pass(*self._lay_out_blocks(req_indices, lengths, anchors))

        first_row = network.config.first_row
        by_row = hidden.unflatten(0, (len(req_indices), -1)).transpose(0, 1)
        hidden = by_row[first_row : first_row + steps].contiguous()  # [steps, requests, hidden_size]
        logits = network.logits(hidden.flatten(0, 1)).unflatten(0, (steps, -1))
        if network.conditions:
            return self._search.grow(req_indices, steps, self._conditioned(logits, hidden, anchors))
        return self._search.grow(req_indices, steps, self._independent(logits, req_indices, lengths))

    def _lay_out_blocks(self, req_indices: Tensor, lengths: Tensor, anchors: Tensor) -> tuple[ForwardBatch, Tensor]:
        """Also the causal masks. A block's KV goes to its positions' slots, where a later extend overwrites it."""
        config = self._network.config
        requests = len(req_indices)
        size = config.block_size
        tokens = functional.pad(anchors[:, None], (0, size - 1), value=config.mask_token).flatten()
        positions = (lengths[:, None] + self._rows).flatten()
        token_req_indices = req_indices.repeat_interleave(size)
        slots = self._states.slots(token_req_indices, positions)
        masks = torch.full_like(positions, 2**size - 1)
        batch = ForwardBatch(
            tokens, positions, slots, token_req_indices, lengths.repeat_interleave(size), masks, requests
        )
        return batch, self._causal_masks.repeat(requests)

    def _independent(self, logits: Tensor, req_indices: Tensor, lengths: Tensor) -> Expand:
        """The nodes of a level all have the same candidates, so every row is ranked once, and all at once."""
        steps, requests, _ = logits.shape
        k = self.shape.topk
        positions = (lengths + 1 + self._rows[:steps, None]).flatten()
        sampling_params = self._indexing.draft_sampling_params(req_indices.repeat(steps), positions, k)
        ranked = self._rank(logits.flatten(0, 1), sampling_params)
        # [steps, requests * k, k]: for each node of a full beam
        tokens, logprobs = (each.repeat_interleave(k, 0).view(steps, -1, k).unbind() for each in ranked)

        def expand(level: Level) -> tuple[Tensor, Tensor]:
            if level.depth:
                return tokens[level.depth], logprobs[level.depth]
            return ranked[0][:requests], ranked[1][:requests]

        return expand

    def _conditioned(self, logits: Tensor, hidden: Tensor, anchors: Tensor) -> Expand:
        network = self._network
        k = self.shape.topk
        owners = torch.arange(len(anchors), device=anchors.device).repeat_interleave(k)  # of a full beam's nodes
        state = None

        def expand(level: Level) -> tuple[Tensor, Tensor]:
            nonlocal state
            if level.batch is None:
                conditioned = network.condition(logits[0], hidden[0], anchors, None)
            else:
                own_logits = logits[level.depth].index_select(0, owners)
                own_hidden = hidden[level.depth].index_select(0, owners)
                own_state = None if state is None else state[level.parents]
                conditioned = network.condition(own_logits, own_hidden, level.batch.tokens, own_state)
            state = conditioned.state
            tokens, logprobs = self._rank(conditioned.logits, level.sampling_params)
            if conditioned.confidence is None:
                return tokens, logprobs
            return tokens, _with_confidence(logprobs, conditioned.confidence)

        return expand


def _with_confidence(logprobs: Tensor, confidence: Tensor) -> Tensor:
    """The best child's probability becomes the geometric mean of its own and the confidence. Its siblings keep step.

    The confidence knows how far the draft tends to be from the target, and the logits know the tokens and the noise.
    """
    return logprobs.add(functional.logsigmoid(confidence.float()) - logprobs[:, :1], alpha=0.5)
