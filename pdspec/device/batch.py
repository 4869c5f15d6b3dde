"""The tensors that describe one step: its requests, its tokens, their trees, and how they are sampled."""

from typing import NamedTuple

from torch import Tensor


class ScheduledBatch(NamedTuple):
    """int64 [requests]; see core.step.SchedulerEntry. A request's root is its last scheduled token."""

    req_indices: Tensor
    num_scheduled_tokens: Tensor
    num_draft_tokens: Tensor
    samples: Tensor
    draft_extends: Tensor
    masked: Tensor


class ForwardBatch(NamedTuple):
    """The tokens of one forward pass; the first six are int64 [tokens]. A request's tokens are neighbours.

    A token sees every slot of its request below `prefix`, and slot `prefix + b` where bit b of `mask` is set.
    That one rule serves prompts, plain decoding, tree verification and draft decode.
    """

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where the token's KV goes: page * page_size + offset
    req_indices: Tensor
    prefixes: Tensor
    masks: Tensor
    runs: int = 0  # at most how many runs of one request's tokens there are; 0 if unknown
    # Under M-RoPE, float32 [tokens, rotated]: this pass's own table, whose rows `positions` then name.
    rope_table: Tensor | None = None
    embeddings: Tensor | None = None  # [tokens, hidden_size], in a pass with images

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:6]

    @property
    def optional_tensors(self) -> dict[str, Tensor]:
        """Those that it has."""
        tensors = {"rope_table": self.rope_table, "embeddings": self.embeddings}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}


class ImageTokens(NamedTuple):
    """The placeholders of a forward pass."""

    indices: Tensor  # [placeholders]
    features: Tensor  # [placeholders, a multiple of hidden_size]: an embedding, then what each early layer adds


class Trees(NamedTuple):
    """int64 [requests, nodes]. Node 0 is the root, and parents come before their children."""

    tokens: Tensor
    parents: Tensor
    depths: Tensor
    masks: Tensor  # bit b is set where node b is the node itself or an ancestor


class Candidates(NamedTuple):
    """Draft tokens that might go into a tree: [requests, candidates].

    They are numbered from 1, parents first, and 0 is the root.
    """

    tokens: Tensor
    scores: Tensor  # the cumulative logprob from the root, so no child's is above its parent's
    parents: Tensor


class Accepted(NamedTuple):
    path: Tensor  # [requests, nodes]: the node at each depth up to `depth`, and any node beyond
    depth: Tensor  # [requests]: how many draft tokens were accepted


class SamplingTensors(NamedTuple):
    """How to sample each row of logits."""

    settings: Tensor  # float32 [rows, 4]: temperature, top-k, top-p, min-p
    seeds: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows], of the token being sampled


class LogitsProcessors(NamedTuple):
    """What changes each row of logits before it is sampled.

    The first three are int64 [rows]. The rest are tables by request index.
    """

    req_indices: Tensor
    nodes: Tensor  # in the request's tree. The draft tokens on the path to it count as output
    masked: Tensor
    penalties: Tensor  # float32 [requests, 4]: whether there are any, or a bias; repetition; frequency; presence
    biases: Tensor  # float32 [requests, vocabulary]
    counts: Tensor  # int32 [requests, vocabulary]: twice the times in the output, plus one if in the prompt
    masks: Tensor  # int32 [requests, nodes, words]: a bit for each token that is allowed
    tree_tokens: Tensor  # int64 [requests, nodes], like the next
    tree_masks: Tensor
