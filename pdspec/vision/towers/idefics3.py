"""SmolVLM's tower, which is Idefics3's: square tiles of an image, and then the whole of it as one more."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from pdspec.vision.registry import register_tower
from pdspec.vision.tower import Pixels, Tower

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_SEPARATOR = "<fake_token_around_image>"


@register_tower("idefics3")
class Idefics3Tower(Tower):
    placeholder = "<image>"
    adjustable = ("size", "do_image_splitting")

    def build_modules(self, config: Any) -> None:
        from transformers.models.idefics3 import modeling_idefics3
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        vision = config.vision_config
        self.vision_model = modeling_idefics3.Idefics3VisionTransformer(vision)
        self.connector = modeling_idefics3.Idefics3Connector(config)
        self._tile_tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2

        tile = {"longest_edge": vision.image_size}
        self.processor = self.make_processor(Idefics3ImageProcessorPil, max_image_size=tile)
        self.require_equal("the processor's max_image_size", self.processor.max_image_size, "the tower's", tile)

    def process(self, picture: "Picture", low_detail: bool) -> Pixels:
        processed = self.processor(
            picture,
            do_image_splitting=self.processor.do_image_splitting and not low_detail,
            do_pad=False,  # every tile is whole
            return_row_col_info=True,
            return_tensors="pt",
        )
        rows = int(processed["rows"][0][0])
        columns = int(processed["cols"][0][0])
        return Pixels(processed["pixel_values"][0], self._text(rows, columns))

    def run(self, values: Tensor, pixels: Pixels) -> Tensor:
        return self.by_tile(self._run_tiles, values).flatten(0, 1)

    def largest_side(self) -> int:
        return 512  # every square is scaled to one size

    def _run_tiles(self, tiles: Tensor) -> Tensor:
        """[tiles, 3, side, side] to [tiles, tokens, hidden_size]."""
        features: Tensor = self.connector(self.vision_model(tiles).last_hidden_state)
        return features

    def _text(self, rows: int, columns: int) -> str:
        def tile(name: str) -> str:
            return f"{_SEPARATOR}<{name}>{self.placeholder * self._tile_tokens}"

        lines = []
        for row in range(1, 1 + rows):
            lines.append("".join(tile(f"row_{row}_col_{column}") for column in range(1, 1 + columns)))
        if lines:
            lines.append("")
        lines.append(tile("global-img") + _SEPARATOR)
        return "\n".join(lines)
