"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5. Each takes a whole image, at about its own size."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pdspec.core.config_reader import ConfigReader
from pdspec.vision.registry import register_tower
from pdspec.vision.tower import Pixels, Tower

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


@register_tower("qwen2_5_vl", "qwen3_5", "qwen3_5_moe")
class QwenTower(Tower):
    placeholder = "<|image_pad|>"
    has_mrope = True
    adjustable = ("min_pixels", "max_pixels")

    def build_modules(self, config: Any) -> None:
        from transformers import AutoModel
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        vision = config.vision_config
        self.require_equal("the tower's out_hidden_size", vision.out_hidden_size, "hidden_size", self.hidden_size)
        self.visual = AutoModel.from_config(vision, dtype=torch.float32)
        self._merge = vision.spatial_merge_size  # a token is a square of this many patches a side

        sizes = {
            "patch_size": vision.patch_size,
            "temporal_patch_size": vision.temporal_patch_size,
            "merge_size": self._merge,
        }
        self.processor = self.make_processor(Qwen2VLImageProcessorPil, **sizes)
        for name, size in sizes.items():
            self.require_equal(f"the processor's {name}", getattr(self.processor, name), "the tower's", size)

    def process(self, picture: "Picture", low_detail: bool) -> Pixels:
        processed = self.processor(picture, return_tensors="pt")
        _, rows, columns = (processed["image_grid_thw"][0] // self._merge).tolist()
        return Pixels(processed["pixel_values"], self.placeholder * (rows * columns), columns)

    def run(self, values: Tensor, pixels: Pixels) -> Tensor:
        width = pixels.columns * self._merge
        grid = torch.tensor([[1, len(values) // width, width]], device=values.device)  # in patches
        output = self.visual(values, grid)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], 1)

    def largest_side(self) -> int:
        return math.isqrt(self.processor.size.longest_edge)  # which is a number of pixels


@register_tower("qwen3_vl", "qwen3_vl_moe")
class DeepStackTower(QwenTower):
    """Some of its layers give features too, which are added to the residual after the language model's first layers."""

    def __init__(self, raw: Mapping[str, Any], processing: Mapping[str, Any]) -> None:
        super().__init__(raw, processing)
        layers = ConfigReader(raw["vision_config"]).get("deepstack_visual_indexes", (8, 16, 24))
        self.feature_size = (1 + len(layers)) * self.hidden_size
