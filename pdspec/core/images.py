"""The images of a request, and their limits."""

import bisect
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_IMAGES = 100  # in one prompt
MAX_IMAGE_BYTES = 32 << 20
MAX_REQUEST_BYTES = 64 << 20  # of a body that may have images, and of all their files
MAX_IMAGE_PIXELS = 80_000_000
LOW_DETAIL_SIDE = 512  # pixels


@dataclass(frozen=True, slots=True)
class ImageFile:
    """As the client sent it."""

    data: bytes = field(repr=False)
    low_detail: bool = False  # whether it is first shrunk to LOW_DETAIL_SIDE

    def key(self, salt: str) -> str:
        """Names all that decides its features. Requests of different salts share none."""
        digest = hashlib.sha256(repr((salt, self.low_detail)).encode())
        digest.update(self.data)
        return digest.hexdigest()


@dataclass(frozen=True, slots=True)
class Image:
    """An image's place in a prompt. Each placeholder token from `start` to `end` takes the next row of its features."""

    key: str
    start: int
    end: int
    # Under M-RoPE its tokens are a grid with this many columns. With 0 they have the positions that text would.
    columns: int = 0
    # It stays in the balancer, until a worker that has to encode the image asks for it.
    file: ImageFile | None = field(default=None, compare=False, metadata={"sent": False})

    def overlaps(self, start: int, end: int) -> bool:
        return self.start < end and start < self.end


def keys_between(images: Sequence[Image], start: int, end: int) -> str:
    """Those of the images that have tokens there, joined."""
    if not images:
        return ""
    first = bisect.bisect_right(images, start, key=lambda image: image.end)
    last = bisect.bisect_left(images, end, key=lambda image: image.start)
    return "".join(image.key for image in images[first:last])
