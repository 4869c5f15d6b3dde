"""NVIDIA ModelOpt's FP8 and NVFP4. Its settings are in config.json, or in hf_quant_config.json beside it."""

import torch

from pdspec.core.config_reader import ConfigReader
from pdspec.kernels.quantized import FP8
from pdspec.quant.fp4 import Fp4Weights
from pdspec.quant.fp8 import Fp8Weights, tensor_or_channel_scales
from pdspec.quant.interface import Module, Scheme
from pdspec.quant.reading import Scales
from pdspec.quant.registry import register_format, unsupported
from pdspec.quant.unquantized import Plain

_MIXED = "MIXED_PRECISION"
# For each quant_algo, SGLang's name for it.
_NAMES = {
    "FP8": "modelopt_fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "modelopt_fp8",
    "NVFP4": "modelopt_fp4",
    "W4A16_NVFP4": "modelopt_fp4",
    _MIXED: "modelopt_mixed",
    None: "modelopt",  # only the KV is quantised
}


@register_format("modelopt")
class ModelOpt:
    def __init__(self, config: ConfigReader) -> None:
        config = ConfigReader(config.section("quantization") or config.raw)
        self._algorithm = _read_algorithm(config, "ModelOpt's")
        self._layers = ConfigReader(config.section("quantized_layers"))
        self._group_size = config.size("group_size", 16)
        self.names = ("modelopt", _NAMES[self._algorithm])

    def scheme(self, module: Module) -> Scheme:
        if module.is_plain or self._algorithm is None:
            return Plain()
        algorithm: str | None = self._algorithm
        if algorithm == _MIXED:
            algorithm = _read_algorithm(ConfigReader(self._layers.section(module.name)), f"{module.name}:")
        if algorithm is None:  # a module that the list names in another way
            algorithm = "NVFP4" if module.spec("weight_scale_2") else "FP8"

        if algorithm.startswith("FP8"):
            return Fp8Weights(tensor_or_channel_scales(module, "weight_scale"), "fp8")
        scales = Scales(module, "weight_scale", width=self._group_size, usual_dtype=FP8)
        global_scale = Scales(module, "weight_scale_2", height=0, usual_dtype=torch.float32)
        return Fp4Weights("weight", scales, "fp4" if algorithm == "NVFP4" else "", global_scale)


def _read_algorithm(config: ConfigReader, owner: str) -> str | None:
    algorithm = config.get("quant_algo")
    if algorithm is None:
        return None
    if str(algorithm) not in _NAMES:
        raise unsupported(f"{owner} quant_algo {algorithm}", ", ".join(filter(None, _NAMES)))
    return str(algorithm)
