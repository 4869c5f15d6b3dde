"""The memory that a worker's networks take on one rank, from their configs alone. Does not import torch."""

from dataclasses import dataclass
from typing import Any

from pdspec.core.config import DraftConfig, EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.core.model_config import ModelConfig, parse_config, resolve_dtype
from pdspec.loader import hub
from pdspec.spec.drafters.eagle.config import parse_head


@dataclass(frozen=True, slots=True)
class Footprint:
    """A lower bound: it leaves out norms, biases, and the parts of a draft head that only its tensors tell of."""

    weight_bytes: int
    token_bytes: int  # of KV
    context_length: int


def read_footprint(config: EngineConfig, rank: Rank) -> Footprint:
    raw = hub.read_config(config.model)
    target = parse_config(raw)
    item_bytes = 4 if resolve_dtype(raw, config.dtype) == "float32" else 2
    weights = _layer_weights(target, rank) + _vocabulary_weights(target, rank)
    kv = _kv_values(target, rank)
    if config.speculation.draft:
        draft_weights, draft_kv = _draft_values(config.speculation.draft, target, rank)
        weights += draft_weights
        kv += draft_kv
    return Footprint(weights * item_bytes, kv * item_bytes, config.context_length or target.max_positions)


def _draft_values(config: DraftConfig, target: ModelConfig, rank: Rank) -> tuple[int, int]:
    """Its weights, and its KV for one token."""
    raw = hub.read_config(config.source)
    try:
        if raw.get("num_hidden_layers", 1) != 1 and "transformer_layer_config" not in raw:
            network = parse_config(raw)
            return _layer_weights(network, rank) + _vocabulary_weights(network, rank), _kv_values(network, rank)
        head = parse_head(raw, set(), _head_algorithm(raw), target)
    except ConfigError:  # the worker knows the draft's tensors too, and so says better what is wrong, if anything
        return 0, 0
    output = len(rank.padded_share(head.own_vocab or 0)) * head.layer.width
    return _layer_weights(head.layer, rank) + output, _kv_values(head.layer, rank)


def _head_algorithm(raw: dict[str, Any]) -> str:
    return "EAGLE3" if "draft_vocab_size" in raw else "EAGLE"


def _layer_weights(network: ModelConfig, rank: Rank) -> int:
    query_heads = len(rank.query_heads(network.heads, network.kv_heads))
    kv_heads = len(rank.kv_heads(network.kv_heads))
    attention = 2 * (query_heads + kv_heads) * network.head_dim
    mlp = 3 * len(rank.share(network.mlp_width))
    return network.layers * (attention + mlp) * network.width


def _vocabulary_weights(network: ModelConfig, rank: Rank) -> int:
    """Every rank has the whole embedding. Only a lone rank can use it as its output head too."""
    rows = network.vocab_size
    if rank.size > 1 or not network.tied_head:
        rows += len(rank.padded_share(network.vocab_size))
    return rows * network.width


def _kv_values(network: ModelConfig, rank: Rank) -> int:
    return network.layers * 2 * len(rank.kv_heads(network.kv_heads)) * network.head_dim
