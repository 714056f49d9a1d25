"""How much memory it takes to decode and shrink an image, from its header."""

from PIL import Image, ImageFile, TiffImagePlugin

# Peak bytes a pixel, measured and rounded up. Pillow keeps RGB in four, and a turn or a crop makes a copy.
PLAIN, CONVERTED, DEEP_GREY = 9, 13, 26
DECODERS = {"WEBP": 20, "AVIF": 24, "HEIF": 22, "JPEG2000": 34}


def footprint(image: Image.Image, stored: tuple[int, int]) -> int:
    """In bytes, of an image that is not loaded yet. `stored` is its size before any draft."""
    pixels = image.width * image.height
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
    working = pixels * (DEEP_GREY if image.mode.startswith(("I", "F")) else PLAIN if is_plain else CONVERTED)
    if image.format in ("JPEG", "MPO"):
        return max(working, 4 * pixels + _coefficients(image) * stored[0] * stored[1] // 4)
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # libtiff unpacks a whole strip or tile
        tile = image.tag_v2.get(TiffImagePlugin.TILEWIDTH, 0) * image.tag_v2.get(TiffImagePlugin.TILELENGTH, 0)
        return working + 8 * max(pixels, tile)
    if image.format == "HEIF" and (image.info.get("bit_depth"), image.info.get("chroma")) == (8, 420):  # a phone's
        return working
    is_deep = isinstance(image, ImageFile.ImageFile) and ";16" in str(image.tile[:1])
    return max(working + 2 * pixels * is_deep, pixels * DECODERS.get(image.format or "", 0))


def _coefficients(jpeg: Image.Image) -> int:
    """Bytes for four pixels. A JPEG of several scans keeps them all, at whatever scale it is decoded."""
    samples = [across * down for _, across, down, _ in jpeg.layer]  # type: ignore[attr-defined]
    return -(-8 * sum(samples) // max([*samples, 1])) if jpeg.info.get("progressive") or jpeg.info.get("scans") else 0
