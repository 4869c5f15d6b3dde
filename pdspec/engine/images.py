"""Decodes and encodes images on threads of their own, so that no step waits for one."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass

from torch import Tensor

from pdspec.core import messages as m
from pdspec.core.errors import ImageError
from pdspec.core.images import ImageFile
from pdspec.scheduling.images import ImageCache
from pdspec.scheduling.sequence import Sequence
from pdspec.vision.threads import one_thread_each
from pdspec.vision.tower import Pixels, Tower

log = logging.getLogger(__name__)

_PREPROCESSING_THREADS = 4  # the largest picture takes about a gigabyte on each
_KEPT_BYTES = 512 << 20  # of preprocessed images, whose requests usually follow at once


@dataclass(frozen=True, slots=True)
class Encoded:
    id: str  # the image's key
    features: Future[Tensor]


class Preprocessor:
    """Finds the size of an image in tokens, and keeps its pixels for a while. Any thread may call it."""

    def __init__(self, tower: Tower | None, on_event: Callable[[m.Event], object]) -> None:
        self._tower = tower
        self._on_event = on_event
        self._threads = one_thread_each(_PREPROCESSING_THREADS, "preprocess")
        self._jobs: dict[str, Future[object]] = {}  # by id, until it is aborted
        self._kept: OrderedDict[str, Pixels] = OrderedDict()  # by key, oldest first
        self._lock = threading.Lock()

    def start(self, command: m.Preprocess) -> None:
        self._jobs[command.id] = self._threads.submit(lambda: self._on_event(self._answer(command)))

    def abort(self, id: str) -> None:
        if job := self._jobs.pop(id, None):
            job.cancel()

    def take(self, key: str) -> Pixels | None:
        with self._lock:
            return self._kept.pop(key, None)

    def flush(self) -> None:
        with self._lock:
            self._kept.clear()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, command: m.Preprocess) -> m.Event:
        if not self._tower:
            return m.Refused(command.id, "image", "is an image, and this worker takes only text")
        try:
            pixels = self._tower.preprocess(command.file)
        except ImageError as error:
            return m.Refused(command.id, "image", str(error))
        except Exception as error:
            log.exception("An image of %s could not be preprocessed", command.id)
            return m.Failed(command.id, f"an image could not be preprocessed: {error!r}")
        with self._lock:
            self._kept[command.key] = pixels
            while sum(each.values.nbytes for each in self._kept.values()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
        return m.Preprocessed(command.id, pixels.text, pixels.columns)


class Encoder:
    """Gets each admitted prompt the features that it lacks. Only the engine's thread calls it."""

    def __init__(
        self, tower: Tower | None, cache: ImageCache, preprocessor: Preprocessor, on_encoded: Callable[[Encoded], None]
    ) -> None:
        self.images = 0  # that the tower has encoded
        self.seconds = 0.0
        self._tower = tower
        self._cache = cache
        self._preprocessor = preprocessor
        self._on_encoded = on_encoded
        self._thread = one_thread_each(1, "encode")
        self._jobs: dict[str, threading.Event] = {}  # by key; setting one cancels its job

    def request(self, sequence: Sequence) -> list[m.Event]:
        """Starts on the images whose pixels are here, and asks the balancer for the files of the rest."""
        wanted: list[m.Event] = []
        for key in dict.fromkeys(image.key for image in self._cache.missing(sequence)):
            if key in self._jobs:
                continue
            if pixels := self._preprocessor.take(key):
                self._start(key, pixels)
            else:
                wanted.append(m.ImageWanted(sequence.id, key))
        return wanted

    def receive(self, sent: m.ImageSent) -> None:
        if sent.key not in self._jobs and self._cache.waiting_for(sent.key):
            self._start(sent.key, sent.file)

    def finish(self, encoded: Encoded) -> tuple[list[m.Event], dict[Sequence, str]]:
        """Gives what to ask the balancer for, and the problem of each request that cannot go on."""
        key = encoded.id
        del self._jobs[key]
        waiting = self._cache.waiting_for(key)
        try:
            features = encoded.features.result()
        except CancelledError:  # another prompt may have come for it since
            return [event for sequence in waiting for event in self.request(sequence)], {}
        except Exception as error:  # such as a GPU that is out of memory
            log.error("An image could not be encoded", exc_info=error)
            return [], dict.fromkeys(waiting, f"an image could not be encoded: {error}")
        self.images += 1
        self._cache.add(key, features)
        return [], {}

    def cancel_unwanted(self) -> None:
        for key, cancelled in self._jobs.items():
            if not self._cache.waiting_for(key):
                cancelled.set()

    def close(self) -> None:
        for cancelled in self._jobs.values():
            cancelled.set()
        self._thread.shutdown()
        if self._tower:
            self._tower.close()

    def _start(self, key: str, image: Pixels | ImageFile) -> None:
        self._jobs[key] = threading.Event()
        job = self._thread.submit(self._encode, image, self._jobs[key])
        job.add_done_callback(lambda done: self._on_encoded(Encoded(key, done)))

    def _encode(self, image: Pixels | ImageFile, cancelled: threading.Event) -> Tensor:
        assert self._tower
        if cancelled.is_set():
            raise CancelledError
        began = time.monotonic()
        pixels = image if isinstance(image, Pixels) else self._tower.preprocess(image)
        features = self._tower.encode(pixels, cancelled)
        self.seconds += time.monotonic() - began
        return features
