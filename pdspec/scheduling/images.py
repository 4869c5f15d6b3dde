"""The features of encoded images, and the admitted prompts that read them or wait for them."""

from collections import OrderedDict
from typing import TYPE_CHECKING

import numpy as np

from pdspec.core.images import Image
from pdspec.core.step import ImageRun, Ints
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.table import RequestTable

if TYPE_CHECKING:
    from torch import Tensor

CACHE_BYTES = 1 << 30  # of host memory; features that prompts are reading may go beyond it
# The prompts that may hold pages while they wait for the tower. The rest stay queued, and others pass them.
_MOST_WAITING = 4


class ImageCache:
    """A prompt holds the features of the images that reach past its cached prefix, until it has been computed."""

    def __init__(self, table: RequestTable, placeholder: int | None, tokens_ahead: int) -> None:
        """A draft model reads `tokens_ahead` tokens past those of a step."""
        self.placeholder = placeholder
        self._table = table
        self._tokens_ahead = tokens_ahead
        self._features: OrderedDict[str, Tensor] = OrderedDict()  # by key, least recently used first
        self._held: dict[Sequence, list[Image]] = {}

    def missing(self, sequence: Sequence) -> list[Image]:
        """Those that an admitted prompt waits for."""
        return [image for image in self._held.get(sequence, ()) if image.key not in self._features]

    def waiting_for(self, key: str) -> list[Sequence]:
        return [each for each in self._held if any(image.key == key for image in self.missing(each))]

    def can_admit(self, sequence: Sequence, cached_tokens: int) -> bool:
        """Behind another prompt that waits for the same image, a request may yet find that one's pages cached."""
        missing = [image for image in _after(sequence, cached_tokens) if image.key not in self._features]
        if not missing:
            return True
        if np.count_nonzero(self._table.awaits_images) >= _MOST_WAITING:
            return False
        return not self.waiting_for(missing[0].key)

    def hold(self, sequence: Sequence, computed: int) -> None:
        if images := _after(sequence, computed):
            self._held[sequence] = images
            self._table.awaits_images[sequence.req_index] = bool(self.missing(sequence))

    def release(self, sequence: Sequence) -> None:
        self._table.awaits_images[sequence.req_index] = False
        if sequence not in self._held:
            return
        for image in self._held.pop(sequence):
            if image.key in self._features:
                self._features.move_to_end(image.key)
        self.shrink(CACHE_BYTES)

    def release_computed(self) -> None:
        for sequence, images in list(self._held.items()):
            if self._table.computed[sequence.req_index] >= images[-1].end:
                self.release(sequence)

    def add(self, key: str, features: "Tensor") -> None:
        waiting = self.waiting_for(key)
        self._features[key] = features
        for sequence in waiting:
            self._table.awaits_images[sequence.req_index] = bool(self.missing(sequence))
        self.shrink(CACHE_BYTES)

    def shrink(self, most_bytes: int) -> None:
        held = {image.key for images in self._held.values() for image in images}
        excess = sum(features.nbytes for features in self._features.values()) - most_bytes
        for key in list(self._features):
            if excess > 0 and key not in held:
                excess -= self._features.pop(key).nbytes

    def runs(self, batch: list[Sequence], num_scheduled_tokens: Ints) -> list[ImageRun]:
        """What a step that is about to be launched reads."""
        runs = []
        for entry, sequence in enumerate(batch if self._held else ()):
            start = self._table.next_position(sequence.req_index)
            end = start + int(num_scheduled_tokens[entry]) + self._tokens_ahead
            for image in self._held.get(sequence, ()):
                if not image.overlaps(start, end):
                    continue
                tokens = np.array(sequence.tokens[image.start : image.end])
                places = image.start + np.flatnonzero(tokens == self.placeholder)  # markers may lie between them
                rows = slice(*np.searchsorted(places, [start, end]).tolist())
                run = ImageRun(entry, places[rows] - start)
                run.features = self._features[image.key][rows]
                runs.append(run)
        return runs


def _after(sequence: Sequence, computed: int) -> list[Image]:
    return [image for image in sequence.request.images if image.end > computed]
