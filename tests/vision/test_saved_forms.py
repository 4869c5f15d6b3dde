"""However a picture was saved, the model gets the pixels that a person sees."""

import base64
import io
import itertools
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from pdspec.core.errors import ImageError
from pdspec.core.images import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, ImageFile
from pdspec.core.pictures import decode_picture, encode_picture, open_picture
from tests.support.pictures import declaring, noise, saved

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
ORIENTATION = 0x0112
BLOCK = 32


def blocks(colours, dtype=np.uint8):
    """Two rows of three blocks, so that any turn or flip shows."""
    values = np.array(colours, dtype)
    return values.reshape(2, 3, *values.shape[1:]).repeat(BLOCK, 0).repeat(BLOCK, 1)


COLOURS = [RED, GREEN, BLUE, WHITE, (0, 0, 0), (200, 100, 50)]
GREYS = [0, 50, 100, 150, 200, 255]
PICTURE = Image.fromarray(blocks(COLOURS))


def assert_seen(data, colours, tolerance=0):
    picture = decode_picture(ImageFile(data))
    assert (picture.mode, picture.size) == ("RGB", PICTURE.size)
    centres = np.array(picture, int)[BLOCK // 2 :: BLOCK, BLOCK // 2 :: BLOCK].reshape(6, 3)
    assert np.abs(centres - np.array(colours).reshape(6, -1)).max() <= tolerance
    # So it is for a picture that was opened in Python, and given to an Engine.
    assert decode_picture(ImageFile(encode_picture(Image.open(io.BytesIO(data))))).tobytes() == picture.tobytes()


@pytest.mark.parametrize(
    ("format", "options", "tolerance"),
    [
        ("PNG", {}, 0),
        ("GIF", {}, 0),
        ("WEBP", {"lossless": True}, 0),
        ("WEBP", {"quality": 95}, 3),
        ("JPEG", {"quality": 95}, 3),
        ("JPEG", {"quality": 95, "progressive": True}, 3),
        ("MPO", {"quality": 95, "save_all": True, "append_images": [noise(8, 8)]}, 3),  # as phones save a depth map
        *(
            (format, {"save_all": True, "append_images": [noise(96, 64)], "lossless": True}, 0)
            for format in ("GIF", "WEBP", "PNG")
        ),
    ],
)
def test_each_format_and_the_first_frame_of_an_animation(format, options, tolerance):
    assert_seen(saved(PICTURE, format, **options), COLOURS, tolerance)


# How a camera stores an upright picture, for each value of the tag.
STORED = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


@pytest.mark.parametrize(("orientation", "format"), list(itertools.product(STORED, ["JPEG", "PNG", "WEBP"])))
def test_turned_by_exif(orientation, format):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    stored = Image.fromarray(STORED[orientation](blocks(COLOURS)))
    assert_seen(saved(stored, format, exif=exif, quality=95), COLOURS, 3)


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_transparency_shows_white(format):
    stored = [(0, 0, 0, 0), (*RED, 0), (0, 0, 0, 255), (0, 0, 0, 128), (*BLUE, 255), (*BLUE, 51)]
    expected = [WHITE, WHITE, (0, 0, 0), (127, 127, 127), BLUE, (204, 204, 255)]
    assert_seen(saved(Image.fromarray(blocks(stored)), format, lossless=True), expected)


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_with_and_without_a_transparent_entry(format):
    picture = Image.fromarray(blocks(range(6)))
    picture.putpalette([value for colour in COLOURS for value in colour])
    assert_seen(saved(picture, format), COLOURS)
    assert_seen(saved(picture, format, transparency=0), [WHITE, *COLOURS[1:]])


def test_one_colour_that_is_transparent():
    assert_seen(saved(PICTURE, transparency=GREEN), [RED, WHITE, *COLOURS[2:]])


def test_grey_in_each_depth():
    grey = Image.fromarray(blocks(GREYS))
    assert_seen(saved(grey), GREYS)
    assert_seen(saved(grey, "JPEG", quality=95), GREYS, 1)
    assert_seen(saved(Image.fromarray(blocks(GREYS) > 120)), [0, 0, 0, 255, 255, 255])
    deep = Image.fromarray(blocks([257 * value for value in GREYS], np.uint16))
    assert_seen(saved(deep), GREYS)
    assert_seen(saved(deep, transparency=257 * 50), [0, 255, *GREYS[2:]])
    with_alpha = Image.fromarray(blocks([(value, 255 * (value != 100)) for value in GREYS]))
    assert_seen(saved(with_alpha), [0, 50, 255, 150, 200, 255])


def test_colour_in_16_bits():
    """Pillow cannot write one."""
    rows = (blocks(COLOURS, np.uint16) * 257).astype(">u2")
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    assert_seen(declaring(*PICTURE.size, depth=16, pixels=pixels), COLOURS)


def test_cmyk():
    inks = [(0, 255, 255, 0), (255, 0, 255, 0), (255, 255, 0, 0), (0, 0, 0, 0), (0, 0, 0, 255), (55, 155, 205, 0)]
    picture = Image.frombytes("CMYK", PICTURE.size, blocks(inks).tobytes())
    assert_seen(saved(picture, "JPEG", quality=95), COLOURS, 2)


def swapped_profile():
    """sRGB with its red and blue primaries exchanged, and another name."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


def test_a_colour_profile_is_applied_unless_it_is_broken():
    assert_seen(saved(PICTURE, icc_profile=swapped_profile()), [colour[::-1] for colour in COLOURS], 1)
    assert_seen(saved(PICTURE.convert("RGBA"), icc_profile=swapped_profile()), [colour[::-1] for colour in COLOURS], 1)
    assert_seen(saved(PICTURE, icc_profile=b"not a profile"), COLOURS)
    assert_seen(saved(Image.fromarray(blocks(GREYS)), icc_profile=swapped_profile()), GREYS)


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01\x12"]
)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_broken_exif_does_not_spoil_a_sound_picture(exif, format):
    assert_seen(saved(PICTURE, format, exif=exif, quality=95), COLOURS, 3)


def test_low_detail_keeps_the_shape_within_512_pixels():
    assert decode_picture(ImageFile(saved(noise(1024, 256)), low_detail=True)).size == (512, 128)
    assert decode_picture(ImageFile(saved(PICTURE), low_detail=True)).size == PICTURE.size


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(format):
    data = saved(noise(64, 64), format)
    for end in (0, 5, 20, len(data) // 2):
        with pytest.raises(ImageError, match="damaged"):
            decode_picture(ImageFile(data[:end]))


@pytest.mark.parametrize("data", [saved(PICTURE, "TIFF"), saved(PICTURE, "BMP"), b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0"])
def test_other_formats_are_refused_with_those_that_are_taken(data):
    with pytest.raises(ImageError, match="PNG, JPEG, WebP or GIF"):
        open_picture(data)


def test_the_limits_are_above_a_phones_photograph():
    assert open_picture(declaring(9248, 6936)).size == (9248, 6936)  # 64 megapixels
    assert open_picture(saved(PICTURE, "JPEG").ljust(25_000_000, b"\0")).size == PICTURE.size
    with pytest.raises(ImageError, match=f"over the limit of {MAX_IMAGE_BYTES}"):
        open_picture(saved(PICTURE).ljust(MAX_IMAGE_BYTES + 1, b"\0"))


def with_size(format, side):
    """A small file whose header declares a square of that side."""
    if format == "PNG":
        return declaring(side, side)
    data = bytearray(saved(PICTURE, format, lossless=True))
    if format == "GIF":
        data[6:10] = struct.pack("<HH", side, side)
    elif format == "WEBP":
        data[21:25] = struct.pack("<I", (side - 1) | (side - 1) << 14)
    else:
        start = data.index(b"\xff\xc0") + 5
        data[start : start + 4] = struct.pack(">HH", side, side)
    return bytes(data)


UNDER_A_CAP = """
import base64, resource, sys, psutil
from pdspec.core.errors import ImageError
from pdspec.core.images import ImageFile
from pdspec.core.pictures import decode_picture
from PIL import Image
Image.init()
cap = psutil.Process().memory_info().vms + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for line in sys.stdin:
    try:
        print(decode_picture(ImageFile(base64.b64decode(line))).size)
    except ImageError as error:
        print(error)
"""


def test_under_a_memory_cap_a_huge_picture_is_refused_before_it_is_decoded():
    """Each would take over 300 MB. Past the cap, decoding could only say that the file is damaged."""
    files = [with_size(format, side) for format in ("PNG", "JPEG", "GIF", "WEBP") for side in (9000, 13000, 16000)]
    files.append(with_size("PNG", 2**31 - 1))
    lossy, extended = saved(PICTURE, "WEBP"), saved(PICTURE, "WEBP", exif=b"Exif")
    assert (lossy[12:16], extended[12:16]) == (b"VP8 ", b"VP8X")
    files.append(lossy[:26] + struct.pack("<HH", 9000, 9000) + lossy[30:])
    files.append(extended[:24] + (60_000).to_bytes(3, "little") * 2 + extended[30:])
    assert max(map(len, files)) < 2000
    lines = b"\n".join(map(base64.b64encode, [*files, saved(PICTURE)]))
    result = subprocess.run([sys.executable, "-c", UNDER_A_CAP], input=lines, capture_output=True, check=True)
    *refusals, sound = result.stdout.decode().splitlines()
    assert [f"limit of {MAX_IMAGE_PIXELS} pixels" in refusal for refusal in refusals] == [True] * len(files), refusals
    assert sound == str(PICTURE.size)
