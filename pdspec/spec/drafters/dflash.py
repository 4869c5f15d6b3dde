"""DFlash, which is a block drafter and no more, and DFlash2, which adds convolutions and a selector."""

import json
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdspec.cache.caches import LayerCache
from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import ModelConfig
from pdspec.layers.base import Layer, StoredNames
from pdspec.layers.causal_lm import CausalLM, DecoderLayer
from pdspec.layers.linear import ReplicatedLinear
from pdspec.layers.norm import Residual
from pdspec.layers.vocabulary import Embedding, LmHead, ReducedLmHead
from pdspec.spec.block.config import BlockConfig, has_dspark_heads, has_module, is_block_draft, parse_block
from pdspec.spec.block.drafter import BlockDraft
from pdspec.spec.block.network import BlockNetwork, Conditioned
from pdspec.spec.drafter import DraftFiles
from pdspec.spec.registry import register_draft


@register_draft
class DFlashDraft(BlockDraft):
    algorithms = ("DFLASH",)

    @classmethod
    def recognise(cls, files: DraftFiles) -> str | None:
        is_dflash = is_block_draft(files.raw, files.names) and not has_dspark_heads(files.raw, files.names)
        return "DFLASH" if is_dflash else None

    def build_network(self, files: DraftFiles, options: ConfigReader) -> BlockNetwork:
        config = parse_block(options, files.names, files.target.config, is_dspark=False)
        if not (has_module(files.names, "candidate_selector") or options.get("selector_rank")):
            self.dialect = "DFlash"
            self.identity = ()
            return BlockNetwork(config, files.target)

        sizes = _Sizes(*map(options.size, _Sizes._fields))
        if config.layers.hidden_size % sizes.conv_group_size:
            raise ConfigError(f"the draft's conv_group_size, {sizes.conv_group_size}, does not divide its hidden_size")
        if config.offsets:
            raise ConfigError("the draft has a d2t or a smaller draft_vocab_size, and DFlash2's selector has neither")
        self.dialect = "DFlash2"
        self.identity = (json.dumps(sizes),)
        return _DFlash2(config, sizes, files.target)


class _Sizes(NamedTuple):
    """DFlash2's own, as config.json names them."""

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


class _Convolution(Layer):
    """Two causal filters along a block: for a sublayer's input and for its output. The input adjusts both kernels."""

    def __init__(self, hidden_size: int, block_size: int, sizes: _Sizes) -> None:
        super().__init__()
        self._block_size = block_size
        self._width = sizes.conv_kernel_size
        self._groups = hidden_size // sizes.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, self._width, hidden_size))
        self.kernel_projection = ReplicatedLinear(hidden_size, 2 * self._width * self._groups)

    def kernels_for(self, x: Tensor) -> tuple[Tensor, ...]:
        """The input's and the output's, each [blocks, block size, kernel size, hidden_size]."""
        by_group = self.kernel_projection(x).view(-1, self._block_size, 2, self._width, self._groups, 1)
        weights: Tensor = self.base_kernel.unflatten(2, (self._groups, -1)) + by_group
        return weights.flatten(4).unbind(2)

    def forward(self, x: Tensor, kernel: Tensor) -> Tensor:
        """`x` is [blocks * block size, hidden_size]. Rows before a block count as zero."""
        blocks = x.view(-1, self._block_size, x.shape[1])
        filtered = kernel[:, :, 0] * blocks
        for back in range(1, min(self._width, self._block_size)):
            filtered += kernel[:, :, back] * functional.pad(blocks[:, :-back], (0, 0, back, 0))
        return filtered.flatten(0, 1)


class _FilteredLayer(DecoderLayer):
    def __init__(self, config: ModelConfig, attention: nn.Module, block_size: int, sizes: _Sizes) -> None:
        super().__init__(config, attention)
        self.attention_conv = _Convolution(config.hidden_size, block_size, sizes)
        self.mlp_conv = _Convolution(config.hidden_size, block_size, sizes)

    def forward(self, residual: Residual, cache: LayerCache) -> None:
        for norm, convolution, sublayer in (
            (self.input_layernorm, self.attention_conv, self.self_attn),
            (self.post_attention_layernorm, self.mlp_conv, self.feed_forward),
        ):
            x = residual.normed(norm)
            before, after = convolution.kernels_for(x)
            residual.add(convolution(sublayer(convolution(x, before), cache), after))


class _Selector(nn.Module):
    def __init__(self, config: ModelConfig, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = Embedding(config.vocab_size, rank)
        self.successor_codebook = LmHead(config.vocab_size, rank)
        self.hidden_projection = ReplicatedLinear(config.hidden_size, rank)


class _DFlash2(BlockNetwork):
    replays = False
    conditions = True

    def __init__(self, config: BlockConfig, sizes: _Sizes, target: CausalLM) -> None:
        super().__init__(config, target, partial(_FilteredLayer, block_size=config.block_size, sizes=sizes))
        self._candidates = sizes.selector_top_k
        self.candidate_selector = _Selector(config.layers, sizes.selector_rank)
        self.reduced_successors: LmHead | None = None

    def adapt(self, checkpoint: StoredNames) -> None:
        super().adapt(checkpoint)
        checkpoint.rename(lambda name: f"{name}.weight" if name.endswith("_codebook") else name)

    def reduce_vocabulary(self, token_map: Tensor, source: str = "--speculative-token-map") -> None:
        super().reduce_vocabulary(token_map, source)
        self.reduced_successors = ReducedLmHead(lambda: self.candidate_selector.successor_codebook, token_map)

    def logits(self, hidden: Tensor) -> Tensor:
        """The selector was trained to choose among a row's best tokens only."""
        logits = super().logits(hidden)
        least = logits.topk(min(self._candidates, logits.shape[1])).values[:, -1:]
        return logits.masked_fill(logits < least, -torch.inf)

    def condition(self, logits: Tensor, hidden: Tensor, tokens: Tensor, state: Tensor | None) -> Conditioned:
        selector = self.candidate_selector
        successors = self.reduced_successors or selector.successor_codebook
        context = selector.predecessor_codebook(tokens) * selector.hidden_projection(hidden)
        return Conditioned(logits + successors(context))
