"""Pictures for tests, and the parts of requests that carry them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def encoded(picture):
    """In base64. It takes a picture, or a file's bytes."""
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{encoded(picture)}"


def image_part(picture, **options):
    """For chat. It also takes a URL."""
    url = picture if isinstance(picture, str) else data_url(picture)
    return {"type": "image_url", "image_url": {"url": url, **options}}


def question(*parts, tokens=8, **fields):
    """A chat body. Each part is a text, a picture, a file's bytes, or a part already."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return each if isinstance(each, dict) else image_part(each)

    messages = [{"role": "user", "content": list(map(part, parts))}]
    settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"messages": messages} | settings | fields


def declaring(width, height, depth=8, pixels=b""):
    """A colour PNG of that size, whatever its compressed `pixels` hold."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def drawn(shape, colour, size=(800, 600)):
    """A circle or a square on white."""
    picture = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    draw = ImageDraw.Draw(picture)
    outline = {"circle": draw.ellipse, "square": draw.rectangle}[shape]
    outline((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return picture


def lettered(word, size=(800, 600)):
    picture = Image.new("RGB", size, "white")
    centre = (size[0] // 2, size[1] // 2)
    ImageDraw.Draw(picture).text(centre, word, fill="black", anchor="mm", font_size=min(size) // 2)
    return picture
