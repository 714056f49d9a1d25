"""JPEG decoding that notices lost data. libjpeg only warns of it and paints on, and Pillow drops its warnings."""

import re

from PIL import Image

from fbn_runtime.errors import ImageError

END = b"\xff\xd9"
SECTOR = bytes(512)
COPIED_PIXELS = 16 * 10**6  # a larger picture is checked at an eighth of its size, and left to Pillow
# Warnings that the sound files of some cameras give. The decoder stops at its first, so they hide any that follow.
_QUIRKS = re.compile(
    "extraneous bytes before marker 0xd[0-9]|Invalid SOS parameters|Inconsistent progression|color conversion"
)


def decode(content: bytes, scan: int, size: tuple[int, int], mode: str) -> Image.Image | bytes:
    """The picture at `size`, which is one of libjpeg's scales, or else the bytes for Pillow to decode.

    `scan` is where the first scan's data begins, and `mode` is Pillow's. A missing end marker is added.
    """
    try:
        import simplejpeg

        height, width, *_ = simplejpeg.decode_jpeg_header(content)
    except (ImportError, ValueError):  # a checkout that was never installed, or a header that only Pillow takes
        return _without_holes(content, scan)
    is_copied = mode != "CMYK" and size[0] * size[1] <= COPIED_PIXELS
    least = (1, 1) if not is_copied else (0, 0) if size == (width, height) else size
    try:
        pixels = simplejpeg.decode_jpeg(content, "CMYK" if mode == "CMYK" else "RGB", False, False, *least[::-1])
    except ValueError as error:
        if "memory" in str(error):
            raise MemoryError from error
        if "end of JPEG file" in str(error) and not content.endswith(END):
            # A card gives zeros for a tail that was never written, and zeros decode as anything else does.
            return decode((content.rstrip(b"\0") if content.endswith(bytes(8)) else content) + END, scan, size, mode)
        if not _QUIRKS.search(str(error)):
            raise ImageError(f"is cut short or damaged ({error})") from error
        unused = re.search(r"(\d+) extraneous bytes before marker 0xd9", str(error))
        return _without_holes(content, scan, int(unused[1]) if unused else 0)
    return Image.fromarray(pixels) if is_copied and pixels.shape[1::-1] == size else content


def is_interleaved(content: bytes, scan: int, channels: int) -> bool:
    """Whether the first scan has every channel, by the length of its header."""
    return content.startswith(b"\xff\xda", scan - 8 - 2 * channels)


def _without_holes(content: bytes, scan: int, unused: int = 0) -> bytes:
    """No sector of zeros may begin in the picture's data, which ends `unused` bytes before the end marker."""
    end = content.find(END, scan) % (len(content) + 1)
    hole = content.find(SECTOR, scan, end)
    is_padding = hole >= end - unused - 8 if unused else not content[hole:end].strip(b"\0")  # libjpeg reads 8 ahead
    if hole >= 0 and not is_padding:
        raise ImageError(f"is damaged (its data is lost from byte {hole})")
    return content
