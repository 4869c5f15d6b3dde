"""Reads the few of the target's weights that a draft shares."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.config import EngineConfig
from pdspec.core.layout import Rank
from pdspec.core.model_config import ModelConfig
from pdspec.kernels.quantized import Quantized
from pdspec.layers.causal_lm import EMBEDDING, LM_HEAD
from pdspec.layers.matrix import MatrixLayer
from pdspec.layers.shards import scheme_of
from pdspec.layers.vocabulary import TiedLmHead
from pdspec.loader import hub
from pdspec.loader.checkpoint import open_weights
from pdspec.loader.modules import check_network
from pdspec.models.registry import build_model, parse_config
from pdspec.runner.placements import target_placement


class Target(NamedTuple):
    """In float32, whatever format the checkpoint has."""

    config: ModelConfig
    embedding: Tensor  # [vocab_size, hidden_size], like the next
    lm_head: Tensor
    logit_scale: float
    norm: Tensor  # the final one


def read_target(config: EngineConfig) -> Target:
    raw = hub.read_config(config.model)
    model = build_model(parse_config(raw))
    weights = open_weights(config.model, torch.float32)
    placement = check_network(model, weights, target_placement(config, raw, Rank()))

    def read(layer: MatrixLayer, tensor: str) -> Tensor:
        (shard,) = layer.shards(tensor.removesuffix(".weight"), placement)
        weight = scheme_of(shard, placement, layer.role).load(weights, shard)
        return weight.to_plain() if isinstance(weight, Quantized) else weight

    embedding = read(model.model.embed_tokens, EMBEDDING)
    lm_head = embedding if isinstance(model.lm_head, TiedLmHead) else read(model.lm_head, LM_HEAD)
    norm = weights.take("model.norm.weight", model.config.hidden_size) + model.model.norm.offset
    return Target(model.config, embedding, lm_head, model.lm_head.scale, norm)
