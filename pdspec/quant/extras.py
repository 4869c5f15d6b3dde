"""What a quantised checkpoint holds beside its weights: scales for the KV cache, and tensors that nothing reads."""

import math
from collections.abc import Mapping

import torch

from pdspec.core.errors import ConfigError
from pdspec.quant.interface import Checkpoint, StoredTensor, TensorSpec
from pdspec.quant.reading import DAMAGED

# The names of a key scale and a value scale, under self_attn.
_KV_SCALES = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale", "kv_scale"),
)
# Activations are scaled by token as they come, so a scale that was fixed for all tokens is not needed.
_ACTIVATION_SCALES = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")
_ATTENTION_SCALES = ("q_scale", "prob_scale", "prob_output_scale", "q_proj.output_scale")
_KV_NAMES = tuple(name for pair in _KV_SCALES for name in pair)
_OPTIONAL = tuple(f".{name}" for name in (*_ACTIVATION_SCALES, *_ATTENTION_SCALES, *_KV_NAMES, "weight_shape"))


def is_optional(name: str) -> bool:
    """Whether a checkpoint may hold a tensor though no layer asks for it."""
    return name.endswith(_OPTIONAL)


def kv_scale_tensors(path: str, specs: Mapping[str, TensorSpec]) -> dict[str, StoredTensor]:
    """Those of one attention layer: none, one for both, or the keys' and then the values'."""
    for pair in _KV_SCALES:
        names = [f"{path}.{name}" for name in pair]
        if not any(name in specs for name in names):
            continue
        shapes = {name: specs[name].shape if name in specs else () for name in names}
        for name, shape in shapes.items():
            if math.prod(shape) != 1:
                raise ConfigError(
                    f"{name} is {list(shape)}, and FP8 KV has one scale for a layer; use --kv-cache-dtype auto"
                )
        return {name: StoredTensor(shape) for name, shape in shapes.items()}
    return {}


def read_kv_scales(path: str, specs: Mapping[str, TensorSpec], checkpoint: Checkpoint) -> tuple[float, float]:
    """For keys, and for values. The cache holds each divided by its scale."""
    scales = []
    for name, tensor in kv_scale_tensors(path, specs).items():
        scale = checkpoint.take(name, *tensor.shape, dtype=torch.float32).item()
        if not 0 < scale < math.inf:
            raise ConfigError(
                f"{name} is {scale}, but must be positive and finite. {DAMAGED}; or use --kv-cache-dtype auto"
            )
        scales.append(scale)
    if not scales:
        return 1.0, 1.0
    return scales[0], scales[-1]
