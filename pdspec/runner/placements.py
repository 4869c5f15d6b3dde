"""The number formats of a worker's networks, from their configs and the flags."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from pdspec.core.config import EngineConfig, ModelSource
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.core.model_config import resolve_dtype
from pdspec.kernels.quantized import FP8
from pdspec.layers.base import Placement
from pdspec.quant.registry import read_format


def target_placement(config: EngineConfig, raw: Mapping[str, Any], rank: Rank) -> Placement:
    name = resolve_dtype(raw, config.dtype)
    if config.kv_cache_dtype not in ("auto", "fp8_e4m3", name):
        raise ConfigError(
            f"--kv-cache-dtype is {config.kv_cache_dtype}, but the model runs in {name}; "
            f"give --dtype {config.kv_cache_dtype} too, or leave the flag out"
        )
    weight_format = read_format(raw, config.model.quantization)
    scales_kv = config.kv_cache_dtype == "fp8_e4m3"
    return Placement(rank, getattr(torch, name), weight_format, scales_kv, ep_size=config.device.ep_size)


def draft_placement(target: Placement, raw: Mapping[str, Any], source: ModelSource) -> Placement:
    """A draft has the target's dtype and KV dtype, and weights in a format of its own."""
    weight_format = read_format(raw, source.quantization, "--speculative-draft-model-quantization")
    return dataclasses.replace(target, weight_format=weight_format)


def kv_dtype_of(placement: Placement) -> torch.dtype:
    return FP8 if placement.scales_kv else placement.dtype
