"""Pictures to show a model, drawn at random."""

import base64
import struct
import zlib
from math import isqrt
from random import Random


def draw(random: Random, width: int, height: int) -> list[bytearray]:
    """Rows of RGB: discs on a gradient, so that no two tiles are alike."""
    top, bottom = random.randbytes(3), random.randbytes(3)
    rows = [
        bytearray(a + (b - a) * y // height for a, b in zip(top, bottom, strict=True)) * width
        for y in range(height)
    ]
    for _ in range(60):
        colour, radius = random.randbytes(3), random.randint(width // 60, width // 8)
        centre, middle = random.randrange(width), random.randrange(height)
        for y in range(max(middle - radius, 0), min(middle + radius, height)):
            half = isqrt(radius**2 - (y - middle) ** 2)
            left, right = max(centre - half, 0), min(centre + half, width)
            rows[y][3 * left : 3 * right] = colour * (right - left)
    return rows


def as_png_url(rows: list[bytearray]) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    depth, truecolour, unfiltered = 8, 2, b"\0"
    header = struct.pack(">IIBBxxx", len(rows[0]) // 3, len(rows), depth, truecolour)
    pixels = zlib.compress(b"".join(unfiltered + row for row in rows))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()
