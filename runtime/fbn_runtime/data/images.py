"""The one image reader: any photo, as an upright 8-bit RGB picture.

Pillow decodes all but JPEGs. The code here covers what its defaults get wrong for us: orientation, deep pixels,
transparency, and decoding a large JPEG at full size.
"""

import io
import mmap
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fbn_runtime.data import jpeg
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.footprint import footprint
from fbn_runtime.errors import ImageError

ImageSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_PIXELS = 250_000_000
# Pillow warns above its setting and refuses above twice that. Its default refuses a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", "Corrupt EXIF|Truncated File Read|Metadata Warning", module="PIL")

# Not all that Pillow knows: some of its formats start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
FILE_COPIES = 3  # that some decoders make, even to read the header
NO_MEMORY = "needs more memory than is free"
OWN_NOTE = "fbn "  # begins a text chunk of every sighting, which was cropped when it was seen

_JPEGS = ("JPEG", "MPO")
_CALLERS_IMAGE = threading.Lock()  # it may load lazily, and be in a batch twice
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_UPRIGHT[orientation] for orientation in range(5, 9)]


def path_of(source: ImageSource) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def is_rgb(source: object) -> TypeGuard[np.ndarray]:
    """Whether it is an array that needs no decoding: `uint8` (H, W, 3)."""
    return isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size > 0


def cut(pixels: np.ndarray, crop: Box | None) -> np.ndarray:
    """A view of that region of (H, W, ...), or all of it."""
    if not crop:
        return pixels
    left, top, right, bottom = _edges(crop, pixels.shape[1], pixels.shape[0])
    return pixels[top:bottom, left:right]


def read_image(source: ImageSource, at_least: int | None = None, crop: Box | None = None) -> Image.Image:
    """The picture that a viewer shows, or its first frame; transparent pixels are white.

    With `at_least`, a JPEG is decoded at the smallest scale that leaves that many pixels on each side.
    An `ImageError` gives the cause without the file's name, which the caller has.
    """
    return read_area(source, at_least, crop)[0]


def read_area(source: ImageSource, at_least: int | None = None, crop: Box | None = None) -> tuple[Image.Image, Box]:
    """`read_image`, and the region that it shows, in pixels of the photo at its full size."""
    with _explained():
        if isinstance(source, np.ndarray):
            return _develop(_from_array(source), crop)
        if isinstance(source, Image.Image):
            with _CALLERS_IMAGE:
                return _develop(source, crop)  # scaled decoding would change the caller's image
        if isinstance(source, bytes):
            return _read_file(io.BufferedReader(io.BytesIO(source)), at_least, crop)
        if isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                return _read_file(file, at_least, crop)
    raise ImageError(f"is a {type(source).__name__}; expected a path, bytes, a Pillow image or an array")


def size_of(content: bytes) -> tuple[int, int]:
    """The two sides, from the header alone."""
    with _explained():
        return _open(io.BufferedReader(io.BytesIO(content))).size


def memory_for(content: bytes, at_least: int | None = None) -> tuple[tuple[int, int], int]:
    """From the header: the two sides, and about the most bytes that reading it and a resize or a crop will hold."""
    with _explained():
        image = _open(file := io.BufferedReader(io.BytesIO(content)))
        stored = image.size
        if image.format in _JPEGS:
            image.info["scans"] = not jpeg.is_interleaved(content, file.tell(), len(image.getbands()))
            _draft(image, at_least, None)
        return stored, footprint(image, stored) + len(content) * (1 if image.format in _JPEGS else FILE_COPIES)


def read_header(source: Path | bytes) -> tuple[tuple[int, int], int]:
    """The photo's upright width and height, and its EXIF orientation if that swaps them, or else 1."""
    with _explained(), source.open("rb") if isinstance(source, Path) else io.BufferedReader(io.BytesIO(source)) as file:
        image, orientation = _open(file), 1
        with suppress(Exception):
            orientation = Image.Image.getexif(image)[ExifTags.Base.Orientation]  # a PNG's own method decodes it
        if _UPRIGHT.get(orientation) not in _SIDEWAYS:
            return image.size, 1
        return image.size if image.format == "TIFF" else image.size[::-1], orientation  # Pillow turns a TIFF itself


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise ImageError(f"is larger than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except MemoryError as error:
        raise ImageError(NO_MEMORY) from error
    except ImageError:
        raise
    except Exception as error:  # each decoder has exceptions of its own for a damaged file
        if isinstance(error, OSError) and error.filename:
            raise ImageError(f"cannot be opened ({error.strerror})") from error
        if "could not create decoder" in str(error):  # libwebp does not say which
            raise ImageError(f"is cut short, or {NO_MEMORY}") from error
        raise ImageError(f"is cut short or damaged ({str(error).strip()})") from error


@cache
def load_heif() -> bool:
    """On first need, as it weighs on every start. False on a platform that has no wheel."""
    try:
        from pi_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener(thumbnails=False)
    return True


def _open(file: "io.BufferedReader[Any]") -> Image.Image:
    start = file.peek(8)
    try:
        return Image.open(file, formats=(*FORMATS, "HEIF") if start[4:8] == b"ftyp" and load_heif() else FORMATS)
    except UnidentifiedImageError as error:
        if not start:
            raise ImageError("is empty") from error
        if start[:4] in (b"II*\0", b"MM\0*"):
            raise ImageError(
                "is a TIFF that is cut short, or has float or 32-bit colour channels; save it with 8 or 16 bits"
            ) from error
        raise ImageError("is not an image in a known format, or is cut short") from error


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or not array.size or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise ImageError(
            f"is a {array.dtype} array of shape {array.shape}; expected uint8 in RGB order, "
            "shaped (height, width, 3), (height, width, 4) or (height, width)"
        )
    return Image.fromarray(np.ascontiguousarray(array))


def _read_file(file: io.BufferedReader, at_least: int | None, crop: Box | None) -> tuple[Image.Image, Box]:
    image = _open(file)
    if image.format not in _JPEGS:
        return _develop(image, crop)
    scan, stored = file.tell(), image.size
    shrink = _draft(image, at_least, crop)
    file.seek(0)
    decoded = jpeg.decode(file.read(), scan, image.size, image.mode)
    if isinstance(decoded, bytes):
        _draft(decoded := _open(io.BufferedReader(io.BytesIO(decoded))), at_least, crop)
    with suppress(Exception):
        decoded.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
    return _develop(decoded, crop, stored, shrink)


def _draft(image: Image.Image, at_least: int | None, crop: Box | None) -> float:
    """Have a JPEG decoded at a smaller scale, and return how many times smaller."""
    if not at_least:
        return 1
    side = min(crop.right - crop.left, crop.bottom - crop.top) if crop else min(image.size)
    factor, width = max(int(side) // at_least, 1), image.width
    drafted = image.draft(None, (max(width // factor, 1), max(image.height // factor, 1)))
    return width / drafted[1][2] if drafted else 1


def _develop(
    image: Image.Image, crop: Box | None, stored: tuple[int, int] | None = None, shrink: float = 1
) -> tuple[Image.Image, Box]:
    """Decode, then make RGB, upright and cropped. A draft is `shrink` times smaller than it is `stored`."""
    deep = isinstance(image, ImageFile.ImageFile) and bool(re.search(";16[BLN]", str(image.tile[:1])))
    _load(image, stored or image.size)
    if not image.width or not image.height:
        raise ImageError("is empty")
    if crop and any(str(key).startswith(OWN_NOTE) for key in image.info):
        crop = None
    size, turn = stored or image.size, None
    with suppress(Exception):  # a viewer shows a photo whose EXIF is malformed, as it is stored
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _to_rgb(image, deep)
    if turn is not None:
        image, size = image.transpose(turn), size[::-1] if turn in _SIDEWAYS else size
        image.info = {}  # or a crop of it would be turned again, by the EXIF or XMP that it inherits
    return (image.crop(_edges(crop, *image.size, shrink)), crop) if crop else (image, Box(0, 0, *size))


def _load(image: Image.Image, stored: tuple[int, int]) -> None:
    """Most decoders fail alike for damage and for want of memory, so see whether that much can be had."""
    try:
        image.load()
    except Exception:
        try:
            mmap.mmap(-1, max(footprint(image, stored), 1), access=mmap.ACCESS_COPY).close()
        except OSError as error:
            raise MemoryError from error
        raise


def _edges(crop: Box, width: int, height: int, shrink: float = 1) -> tuple[int, int, int, int]:
    """In whole pixels of a picture that was decoded `shrink` times smaller."""
    left, top, right, bottom = (round(edge / shrink) for edge in crop)
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        size = f"{width * shrink:.0f}×{height * shrink:.0f}"
        raise ImageError(f"is {size} pixels, which does not hold the crop {','.join(map(str, crop))}")
    return left, top, right, bottom


def _to_rgb(image: Image.Image, deep: bool) -> Image.Image:
    """`deep` says that the file had 16 bits a channel. Of colour channels, Pillow keeps the high byte."""
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif deep and np.asarray(image)[..., :3].max() < 16:
        raise ImageError("has 12-bit data in 16-bit colour channels, which shows as black; scale it to 16 bits")
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey pixels. Files do not say which value is white, so the brightest pixels decide."""
    values = np.asarray(image)
    hidden = values == image.info.get("transparency", np.nan)
    shown = values if hidden.all() else values[~hidden]
    low, high = np.quantile(shown, [0.001, 0.999]).tolist()  # a hot pixel must not decide
    if low == high:
        low, high = float(shown.min()), float(shown.max())
    if image.mode == "F":
        expected = "0 to 1, or 0 to 255"
        white = 1 if high <= 1.01 else 255 if 16 <= high <= 256 else None
    else:
        expected = "0 to 65535"
        white = next((white for white in (255, 4095, 65535) if high <= white), None)
    if white is None or not low >= -0.01 * white:
        kind = "float" if image.mode == "F" else "integer"
        raise ImageError(f"has {kind} pixels from {low:g} to {high:g}; expected {expected}")
    black, span = 0.0, float(white)
    if 0 < high - low < white / 8:  # as from a thermal camera or a microscope, whose viewers stretch it too
        black, span = low, high - low
    scaled = np.rint((values - np.float32(black)) * np.float32(255 / span)).clip(0, 255).astype(np.uint8)
    scaled[hidden] = 255
    return Image.fromarray(scaled)
