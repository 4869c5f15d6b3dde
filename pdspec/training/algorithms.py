"""The values of `train-draft --algorithm`, and the shape that each gives a draft."""

from dataclasses import dataclass

from pdspec.core.errors import ConfigError
from pdspec.spec.drafters.eagle.config import default_aux_layers
from pdspec.training.block import TrainableDFlash, TrainableDSpark
from pdspec.training.eagle3 import TrainableEagle3
from pdspec.training.trainable import Setup, TrainableDraft

_BLOCK_DRAFTS = {"DFLASH": TrainableDFlash, "DSPARK": TrainableDSpark}
_EAGLE_DEPTH = 3
_BLOCK_DEPTH = 7
_TARGET_LAYERS_EACH = 12  # for each layer of a block drafter
_MOST_LAYERS = 5


@dataclass(frozen=True, slots=True)
class Algorithm:
    name: str
    depth: int
    layers: int
    aux_layers: tuple[int, ...]  # the same for all, so that one set of responses serves each

    @classmethod
    def choose(cls, name: str, depth: int | None, layers: int | None, target_layers: int) -> "Algorithm":
        aux_layers = _choose_aux_layers(target_layers)
        if name in _BLOCK_DRAFTS:
            layers = layers or min(max(target_layers // _TARGET_LAYERS_EACH, 1), _MOST_LAYERS)
            return cls(name, depth or _BLOCK_DEPTH, layers, aux_layers)
        if layers not in (None, 1):
            raise ConfigError(f"--draft-layers is {layers}, but an EAGLE-3 head has 1; it is for DFLASH and DSPARK")
        if target_layers < 3:
            raise ConfigError(
                f"an EAGLE-3 head reads three of its target's layers, and this target has {target_layers}"
            )
        return cls(name, depth or _EAGLE_DEPTH, 1, aux_layers)

    @property
    def identity(self) -> tuple[str | int, ...]:
        """For the name of a checkpoint. It is empty for EAGLE-3, so that a run of any release resumes."""
        return (self.name, self.layers) if self.name in _BLOCK_DRAFTS else ()

    def build(self, setup: Setup) -> TrainableDraft:
        if self.name in _BLOCK_DRAFTS:
            return _BLOCK_DRAFTS[self.name](setup, self.layers)
        return TrainableEagle3(setup)


def _choose_aux_layers(layers: int) -> tuple[int, ...]:
    if layers <= 3:
        return tuple(range(1, layers + 1))
    if layers < 7:
        return 1, max(2, layers // 2), layers - 1
    return default_aux_layers(layers)
