"""From an image file to the pixels that a person sees. The balancer only opens a file, and a worker decodes it."""

import contextlib
import io
import struct
from collections.abc import Iterator

from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from pdspec.core.errors import ImageError
from pdspec.core.images import LOW_DETAIL_SIDE, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, ImageFile

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_MANY_PIXELS = f"over the limit of {MAX_IMAGE_PIXELS} pixels"


def open_picture(data: bytes) -> Image.Image:
    """Reads only the header, which also says what kind of file it is."""
    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(f"has {len(data)} bytes, over the limit of {MAX_IMAGE_BYTES}")
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        _require_few_pixels(*_webp_size(data))
    with _file_errors():
        picture = Image.open(io.BytesIO(data), formats=_FORMATS)
    _require_few_pixels(*picture.size)
    return picture


def decode_picture(file: ImageFile) -> Image.Image:
    """Upright, in sRGB, and on white where it is transparent. Of an animation, the first frame."""
    picture = open_picture(file.data)
    with _file_errors():
        picture = _as_seen(picture)
    if file.low_detail:
        picture.thumbnail((LOW_DETAIL_SIDE, LOW_DETAIL_SIDE))
    return picture


def encode_picture(picture: Image.Image) -> bytes:
    """A file that gives the same pixels as the one which `picture` was opened from."""
    file = io.BytesIO()
    _as_seen(picture.copy()).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def _require_few_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ImageError(f"is {width} by {height}, {_TOO_MANY_PIXELS}")


def _webp_size(data: bytes) -> tuple[int, int]:
    """Pillow cannot be asked: it allocates a WebP file's canvas as it opens it."""

    def field(first_byte: int, shift: int, bits: int) -> int:
        return int.from_bytes(data[first_byte : first_byte + 4], "little") >> shift & (1 << bits) - 1

    match data[12:16]:
        case b"VP8X":  # extended
            return field(24, 0, 24) + 1, field(27, 0, 24) + 1
        case b"VP8L":  # lossless
            return field(21, 0, 14) + 1, field(21, 14, 14) + 1
        case _:
            return field(26, 0, 14), field(28, 0, 14)


def _as_seen(picture: Image.Image) -> Image.Image:
    picture.load()
    with contextlib.suppress(SyntaxError, struct.error):  # viewers disregard broken EXIF
        ImageOps.exif_transpose(picture, in_place=True)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith("I"):  # grey in 16 bits, which a conversion would clip
        picture = picture.point(lambda value: value / 257 + 0.5).convert("L")
    if not picture.has_transparency_data:
        return _in_srgb(picture, profile)
    picture = picture.convert("RGBA")
    white = Image.new("RGB", picture.size, "white")
    return Image.composite(_in_srgb(picture, profile), white, picture.getchannel("A"))


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if picture.mode not in ("RGB", "CMYK", "L"):
        picture = picture.convert("RGB")
    with contextlib.suppress(ImageCms.PyCMSError):  # viewers disregard a profile that is broken, or is for another mode
        if profile and "sRGB" not in ImageCms.getProfileDescription(io.BytesIO(profile)):
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextlib.contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ImageError(f"is {_TOO_MANY_PIXELS}") from None
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file, or its header is damaged") from None
    except Exception as error:  # Pillow's readers raise many unrelated types
        raise ImageError(f"is a damaged file: {error or type(error).__name__}") from None
