"""Loads a worker's vision tower. Rank 0 has all of it, unquantised, and the other ranks have none."""

import threading

import torch

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.kernels.interface import Kernels
from pdspec.layers.base import Placement
from pdspec.loader.checkpoint import Weights, open_weights
from pdspec.loader.modules import check_network, load_network, weight_bytes
from pdspec.quant.unquantized import Unquantized
from pdspec.vision.tower import WITHOUT_TOWER, Tower


def tower_bytes(tower: Tower | None, config: EngineConfig, dtype: torch.dtype, rank: Rank) -> int:
    if tower is None or rank.number:
        return 0
    return weight_bytes(tower, _placement(torch.float32 if config.device.kind == "cpu" else dtype))


def open_tower(tower: Tower, config: EngineConfig, dtype: torch.dtype) -> Weights:
    """Refuses a checkpoint whose headers do not fit."""
    weights = open_weights(config.model, dtype)
    try:
        check_network(tower, weights, _placement(dtype))
    except ConfigError as error:
        raise ConfigError(f"cannot load the vision tower: {error}. {WITHOUT_TOWER}") from error
    return weights


def load_tower(tower: Tower, weights: Weights, kernels: Kernels, threads: int) -> str:
    """Returns a digest of its weights."""
    digest = load_network(tower, weights, kernels, _placement(weights.dtype), positions=0, alone=True)
    tower.start(threads)
    return digest


def encoding_bytes(tower: Tower, device: torch.device) -> int:
    """What a GPU needs for the largest image. It runs beside steps, so it cannot share their memory."""
    pixels = tower.largest_pixels()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    at_rest = torch.cuda.memory_reserved(device)
    try:
        tower.encode(pixels, threading.Event())
    except torch.OutOfMemoryError as error:
        remedy = f"Give --mm-process-config a lower max_pixels. {WITHOUT_TOWER}"
        raise ConfigError(f"{device} ran out of memory for the largest image. {remedy}") from error
    return torch.cuda.max_memory_reserved(device) - at_rest


def _placement(dtype: torch.dtype) -> Placement:
    return Placement(Rank(), dtype, Unquantized(None))
