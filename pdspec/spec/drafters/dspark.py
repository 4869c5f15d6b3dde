"""DSpark: a block drafter whose Markov head adds what the token before says, and whose confidence head rates a row."""

import json

import torch
from torch import Tensor, nn

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.linear import ReplicatedLinear
from pdspec.layers.vocabulary import Embedding, LmHead, ReducedLmHead
from pdspec.spec.block.config import BlockConfig, has_dspark_heads, has_module, is_block_draft, parse_block
from pdspec.spec.block.drafter import BlockDraft
from pdspec.spec.block.network import BlockNetwork, Conditioned
from pdspec.spec.drafter import DraftFiles
from pdspec.spec.registry import register_draft


@register_draft
class DSparkDraft(BlockDraft):
    algorithms = ("DSPARK",)

    @classmethod
    def recognise(cls, files: DraftFiles) -> str | None:
        is_dspark = is_block_draft(files.raw, files.names) and has_dspark_heads(files.raw, files.names)
        return "DSPARK" if is_dspark else None

    def build_network(self, files: DraftFiles, options: ConfigReader) -> BlockNetwork:
        config = parse_block(options, files.names, files.target.config, is_dspark=True)
        rank = options.size("markov_rank", least=0)
        kind = str(options.get("markov_head_type", "vanilla")).lower()
        if kind not in _MARKOV_HEADS:
            raise ConfigError(f"the draft's markov_head_type is {kind!r}, and not one of {', '.join(_MARKOV_HEADS)}")
        has_confidence = options.flag("enable_confidence_head", has_module(files.names, "confidence_head"))
        with_markov = options.flag("confidence_head_with_markov", bool(rank)) and has_confidence
        if with_markov and not rank:
            raise ConfigError("the draft's confidence_head_with_markov is true, but its markov_rank is 0")

        self.dialect = "DSpark"
        self.identity = (json.dumps([rank, kind, has_confidence, with_markov]),)
        markov_head = _MARKOV_HEADS[kind](config, rank) if rank else None
        confidence_head = _ConfidenceHead(config.layers.hidden_size, rank * with_markov) if has_confidence else None
        return _DSpark(config, files.target, markov_head, confidence_head)


class _MarkovHead(nn.Module):
    """A bias on the logits, of low rank: markov_w2 times the previous token's row of markov_w1."""

    def __init__(self, config: BlockConfig, rank: int) -> None:
        super().__init__()
        vocab_size = config.layers.vocab_size
        self.markov_w1 = Embedding(vocab_size, rank)
        self.markov_w2 = LmHead(config.own_vocab or vocab_size, rank)

    def mix(self, rows: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What markov_w2 multiplies, and the next state."""
        return rows, None


class _GatedHead(_MarkovHead):
    def __init__(self, config: BlockConfig, rank: int) -> None:
        super().__init__(config, rank)
        self.gate_proj = ReplicatedLinear(config.layers.hidden_size + rank, rank, bias=True)

    def mix(self, rows: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.gate_proj(torch.cat([hidden, rows], 1)).sigmoid() * rows, None


class _RecurrentHead(_MarkovHead):
    """Its state runs down each path of the tree."""

    def __init__(self, config: BlockConfig, rank: int) -> None:
        super().__init__(config, rank)
        self.joint_proj = ReplicatedLinear(2 * rank + config.layers.hidden_size, 3 * rank, bias=True)

    def mix(self, rows: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if state is None:
            state = torch.zeros_like(rows)
        kept, candidate, output = self.joint_proj(torch.cat([state, rows, hidden], 1)).chunk(3, 1)
        return output.tanh(), candidate.tanh().lerp(state, kept.sigmoid())


_MARKOV_HEADS = {"vanilla": _MarkovHead, "gated": _GatedHead, "rnn": _RecurrentHead}


class _ConfidenceHead(nn.Module):
    def __init__(self, hidden_size: int, rank: int) -> None:
        """With a `rank`, it also reads the previous token's row of markov_w1."""
        super().__init__()
        self.reads_markov = bool(rank)
        self.proj = ReplicatedLinear(hidden_size + rank, 1, bias=True)


class _DSpark(BlockNetwork):
    conditions = True

    def __init__(
        self,
        config: BlockConfig,
        target: CausalLM,
        markov_head: _MarkovHead | None,
        confidence_head: _ConfidenceHead | None,
    ) -> None:
        super().__init__(config, target)
        self.markov_head = markov_head
        self.confidence_head = confidence_head
        self.reduced_w2: LmHead | None = None

    def reduce_vocabulary(self, token_map: Tensor, source: str = "--speculative-token-map") -> None:
        super().reduce_vocabulary(token_map, source)
        if markov_head := self.markov_head:
            self.reduced_w2 = ReducedLmHead(lambda: markov_head.markov_w2, token_map)

    def condition(self, logits: Tensor, hidden: Tensor, tokens: Tensor, state: Tensor | None) -> Conditioned:
        markov_head = self.markov_head
        confidence_head = self.confidence_head
        features = hidden
        if markov_head:
            rows = markov_head.markov_w1(tokens)
            mixed, state = markov_head.mix(rows, hidden, state)
            logits = logits + (self.reduced_w2 or markov_head.markov_w2)(mixed)
            if confidence_head and confidence_head.reads_markov:
                features = torch.cat([hidden, rows], 1)
        return Conditioned(logits, confidence_head.proj(features) if confidence_head else None, state)
