"""What every vision tower shares. Its modules and its image processor are transformers' own."""

import copy
import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError, ImageError
from pdspec.core.images import ImageFile
from pdspec.core.model_config import nested_text_config
from pdspec.layers.base import Network, StoredNames
from pdspec.loader.modules import without_weights
from pdspec.vision.threads import ATTENTION, TowerThreads

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

WITHOUT_TOWER = "For text alone, give --language-model-only"


class Pixels(NamedTuple):
    """A preprocessed image."""

    values: Tensor
    text: str  # what stands for it in a prompt: a placeholder for each row of its features, and any markers
    columns: int = 0  # as in core.images.Image


class Tower(Network):
    """A kind of tower is a subclass. Its modules have the checkpoint's names, less a leading `model.`."""

    placeholder: ClassVar[str]
    has_mrope: ClassVar[bool] = False
    adjustable: ClassVar[tuple[str, ...]]  # the settings that --mm-process-config may give
    processor: Any

    def __init__(self, raw: Mapping[str, Any], processing: Mapping[str, Any]) -> None:
        """`raw` is config.json, and `processing` has the image processor's settings. It builds nothing yet."""
        super().__init__()
        self.placeholder_id = ConfigReader(raw).size("image_token_id")
        self.hidden_size = ConfigReader(nested_text_config(raw, "")).size("hidden_size")
        self.feature_size = self.hidden_size
        self._raw = raw
        self._processing = processing
        self._threads: TowerThreads | None = None
        self._stream: torch.cuda.Stream | None = None
        self._cancelled = threading.Event()

    def build_modules(self, config: Any) -> None:
        """From transformers' config of the whole model. It also sets `processor`."""
        raise NotImplementedError

    def process(self, picture: "Picture", low_detail: bool) -> Pixels:
        raise NotImplementedError

    def run(self, values: Tensor, pixels: Pixels) -> Tensor:
        """[placeholders, feature_size]. `values` are those of `pixels`, on the device."""
        raise NotImplementedError

    def largest_side(self) -> int:
        """Of a square picture that takes as much memory to encode as any."""
        raise NotImplementedError

    @property
    def identity(self) -> str:
        """All that decides an image's features, apart from the weights."""
        vision = {key: value for key, value in self._raw["vision_config"].items() if not _is_bookkeeping(key)}
        return json.dumps([vision, self._raw.get("scale_factor"), self._processing], sort_keys=True)

    def build(self) -> None:
        """With no weights yet."""
        import transformers

        settings = {key: value for key, value in self._raw.items() if key != "quantization_config"}
        try:
            config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))  # it changes what it is given
            config.vision_config._attn_implementation = "sdpa"
            with without_weights():
                self.build_modules(config)
            blank = self._blank(64)  # the processor looks at most of its settings only when it runs
        except ConfigError:
            raise
        except Exception as error:  # transformers raises many unrelated types
            raise ConfigError(
                f"cannot build the vision tower or its image processor: {error}. {WITHOUT_TOWER}"
            ) from error
        if not blank.values.isfinite().all():
            raise ConfigError(
                f"image_mean, image_std or rescale_factor gives pixels that are not finite. {WITHOUT_TOWER}"
            )
        self._vision_config = config.vision_config

    def make_processor(self, kind: Any, **defaults: Any) -> Any:
        return kind(**defaults | copy.deepcopy(dict(self._processing)))

    def adapt(self, checkpoint: StoredNames) -> None:
        """Drops the language model, so that none of it is read or hashed again."""
        prefixes = tuple(f"{name}." for name, _ in self.named_children())

        def keep(name: str) -> str | None:
            name = name.removeprefix("model.")
            return name if name.startswith(prefixes) else None

        checkpoint.rename(keep)

    def start(self, threads: int) -> None:
        """Once its weights are loaded. It will run beside the steps: on threads of its own, or on a stream."""
        device = self.kernels.device
        for name, module in self.named_modules():
            if name.endswith(".mlp"):
                module.register_forward_pre_hook(self._stop_if_cancelled)
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))
        else:
            self._threads = TowerThreads(self, threads)
            self._vision_config._attn_implementation = ATTENTION

    def close(self) -> None:
        self._cancelled.set()
        if self._threads:
            self._threads.close()

    def preprocess(self, file: ImageFile) -> Pixels:
        """Any thread may call it."""
        from pdspec.core.pictures import decode_picture  # a host for text alone need not have Pillow

        picture = decode_picture(file)
        try:
            return self.process(picture, file.low_detail)
        except ValueError as error:
            raise ImageError(f"does not suit the model: {error}") from None

    def largest_pixels(self) -> Pixels:
        return self._blank(self.largest_side())

    def encode(self, pixels: Pixels, cancelled: threading.Event) -> Tensor:
        """The features, in host memory. One image at a time, so that no batch can change how they round."""
        self._cancelled = cancelled
        if self._threads:
            features = self.run(pixels.values.float(), pixels)
        else:
            with torch.cuda.device(self.kernels.device), torch.cuda.stream(self._stream):
                values = pixels.values.to(self.kernels.device).to(next(self.parameters()).dtype)
                features = self.run(values, pixels).cpu()
        expected = (pixels.text.count(self.placeholder), self.feature_size)
        if features.shape != expected:
            raise ImageError(f"the tower gave features of {list(features.shape)}, where {list(expected)} are needed")
        return features

    def by_tile(self, function: Callable[[Tensor], Tensor], tiles: Tensor) -> Tensor:
        """For an image whose tiles do not see each other. A GPU takes them all at once."""
        return self._threads.by_tile(function, tiles) if self._threads else function(tiles)

    def require_equal(self, name: str, value: Any, other_name: str, other: Any) -> None:
        if value != other:
            raise ConfigError(f"{name} is {value}, but {other_name} is {other}. {WITHOUT_TOWER}")

    def _blank(self, side: int) -> Pixels:
        from PIL import Image

        return self.process(Image.new("RGB", (side, side)), low_detail=False)

    def _stop_if_cancelled(self, *hook_arguments: object) -> None:
        if self._cancelled.is_set():
            raise CancelledError


def _is_bookkeeping(key: str) -> bool:
    return key.startswith("_") or key in ("transformers_version", "dtype", "torch_dtype")
