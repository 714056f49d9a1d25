import contextlib
import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import read_image
from fbn_runtime.errors import ImageError
from fbn_runtime.gallery.photos import LONG_SIDE, SHORT_SIDE
from fbn_runtime.preprocessing import Preprocessing, is_blank
from tests.bundles import encoded

ROWS, COLUMNS = np.mgrid[:48, :64]
# No flip or turn maps this to itself.
PICTURE = np.dstack([ROWS * 5, COLUMNS * 4, (ROWS < 16) * (COLUMNS < 32) * 200]).astype(np.uint8)
GREY = PICTURE[..., 1]
# How a camera stores the upright picture, for each orientation tag.
STORED = {
    1: PICTURE,
    2: PICTURE[:, ::-1],
    3: PICTURE[::-1, ::-1],
    4: PICTURE[::-1],
    5: PICTURE.swapaxes(0, 1),
    6: np.rot90(PICTURE),
    7: PICTURE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PICTURE, -1),
}


def gap(source, expected, **options):
    """The mean difference in levels."""
    found = np.asarray(read_image(source, **options))
    assert found.shape == (*expected.shape[:2], 3)
    return np.abs(found - np.atleast_3d(expected).astype(int)).mean()


def oriented(format, orientation):
    image, exif = Image.fromarray(STORED[orientation]), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if format == "HEIF":
        import pillow_heif  # here, so that a GPU host without it can collect the tests

        pillow_heif.encode("RGB", image.size, image.tobytes(), buffer := io.BytesIO(), exif=exif.tobytes(), quality=95)
        return buffer.getvalue()
    return encoded(image, format, exif=exif.tobytes(), **({"quality": 95} if format != "TIFF" else {}))


def png(width, height, depth, colour_type, rows=b""):
    """What Pillow cannot write: 16-bit colour, or a header that claims any size."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_colour(scale):
    return png(64, 48, 16, 2, b"".join(b"\0" + (row.astype(int) * scale).astype(">u2").tobytes() for row in PICTURE))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF", "HEIF", "PNG", "TIFF"])
def test_every_orientation_is_read_upright(format, orientation):
    assert gap(oriented(format, orientation), PICTURE) <= (0 if format in ("PNG", "TIFF") else 3)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF", "HEIF", "PNG", "TIFF"])
def test_a_crop_of_a_photo_that_was_turned_is_not_turned_again(format):
    assert gap(read_image(oriented(format, 6)).crop((0, 0, 40, 30)), PICTURE[:30, :40]) < 3


def test_a_pillow_image_is_turned_upright_and_left_unchanged(tmp_path):
    (tmp_path / "a.jpg").write_bytes(oriented("JPEG", 6))
    with Image.open(tmp_path / "a.jpg") as image:
        assert gap(image, PICTURE, at_least=8) < 3
        assert (image.size, image.getexif()[ExifTags.Base.Orientation]) == ((48, 64), 6)


@pytest.mark.parametrize(
    ("pixels", "format"),
    [
        (GREY.astype(np.uint16) * 257, "PNG"),
        (GREY.astype(np.uint16) * 257, "TIFF"),
        (GREY.astype(np.uint16) * 16, "PNG"),
        (GREY.astype(np.int32) * 257, "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (GREY.astype(np.float32), "TIFF"),
    ],
    ids=["16-bit-png", "16-bit-tiff", "12-in-16", "32-bit", "float-to-1", "float-to-255"],
)
def test_deep_grey_is_scaled(pixels, format):
    assert gap(encoded(Image.fromarray(pixels), format), GREY) < 1


def test_deep_grey_in_a_narrow_band_is_stretched():
    assert gap(encoded(Image.fromarray(GREY + np.uint16(8000)), "TIFF"), GREY) < 2


def test_a_hot_pixel_does_not_darken_the_rest():
    pixels = GREY.astype(np.uint16) * 16
    pixels[0, 0] = 65535
    assert gap(encoded(Image.fromarray(pixels), "PNG"), GREY) < 1


def test_malformed_exif_is_ignored():
    assert gap(encoded(Image.fromarray(PICTURE), "PNG", exif=b"Exif\0\0garbagegarbage"), PICTURE) == 0


def test_deep_colour_is_scaled_or_refused_but_never_black():
    assert gap(deep_colour(257), PICTURE) == 0
    with pytest.raises(ImageError, match="12-bit"):
        read_image(deep_colour(16))


@pytest.mark.parametrize("factor", [-1, 0.01, 1000, np.nan])
def test_floats_in_no_known_range_are_refused(factor):
    with pytest.raises(ImageError, match="float pixels"):
        read_image(encoded(Image.fromarray(GREY * np.float32(factor)), "TIFF"))


@pytest.mark.parametrize("hidden", [0, 99])
@pytest.mark.parametrize("form", ["RGBA", "LA", "palette", "16-bit"])
def test_colour_under_transparent_pixels_has_no_effect(form, hidden):
    clear = ROWS < 20
    grey, options = np.where(clear, hidden, GREY | 1 | 4).astype(np.uint8), {}
    if form == "palette":
        image, options = Image.fromarray(grey).convert("P"), {"transparency": hidden}
    elif form == "16-bit":
        image, options = Image.fromarray(grey * np.uint16(257)), {"transparency": hidden * 257}
    else:
        image = Image.fromarray(np.dstack([grey, np.uint8(255) * ~clear])).convert(form)
    assert gap(encoded(image, "PNG", **options), np.where(clear, 255, grey)) == 0


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("P", "GIF", {}),
        ("1", "BMP", {}),
    ],
)
def test_other_modes_are_read(mode, format, options):
    image = Image.fromarray(PICTURE).convert(mode)
    assert gap(encoded(image, format, **options), np.asarray(image.convert("RGB"))) < 3


@pytest.mark.parametrize("format", ["GIF", "TIFF", "WEBP", "PNG", "MPO"])
def test_the_first_frame_is_read(format):
    first, second = Image.fromarray(GREY), Image.fromarray(255 - GREY)
    assert gap(encoded(first, format, save_all=True, append_images=[second]), GREY) < 3


@pytest.mark.parametrize("size", [(1, 1), (30_000, 3), (2, 5000)], ids=["dot", "panorama", "tower"])
def test_any_shape_fills_the_input(size):
    pixels = Preprocessing(32).pixels(encoded(Image.new("RGB", size, "red"), "JPEG"))
    assert pixels.shape == (32, 32, 3)
    assert np.abs(pixels - np.array([255, 0, 0])).max() < 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")  # pytest drops the reader's filter
def test_200_megapixels_are_decoded_at_an_eighth():
    assert read_image(encoded(Image.new("L", (16_320, 12_240)), "JPEG"), at_least=224).size == (2040, 1530)


def test_more_than_the_limit_is_refused_from_the_header():
    with pytest.raises(ImageError, match="250 megapixels"):
        read_image(png(16_000, 16_000, 8, 0))


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_crop_is_of_the_upright_photo_at_any_scale(orientation):
    source, crop = oriented("JPEG", orientation), Box(16, 0, 64, 32)
    assert gap(source, PICTURE[:32, 16:], crop=crop) < 3
    assert gap(source, np.asarray(Image.fromarray(PICTURE[:32, 16:]).reduce(4)), crop=crop, at_least=8) < 6
    with pytest.raises(ImageError, match="64×48 pixels"):
        read_image(source, crop=Box(0, 0, 48, 64))


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (GREY, GREY),
        (GREY[..., None], GREY),
        (np.dstack([PICTURE, np.full_like(GREY, 255)]), PICTURE),
        (PICTURE[::2, ::-1, ::-1], PICTURE[::2, ::-1, ::-1].copy()),
    ],
    ids=["grey", "one-channel", "rgba", "non-contiguous"],
)
def test_arrays_are_read(array, expected):
    assert gap(array, expected) == 0


@pytest.mark.parametrize("array", [PICTURE / 255, PICTURE.transpose(2, 0, 1), PICTURE[:0], GREY[0]])
def test_other_arrays_are_refused_with_the_expected_form(array):
    with pytest.raises(ImageError, match=r"expected uint8 .*\(height, width, 3\)"):
        read_image(array)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_cut_short_file_is_refused(format):
    whole = oriented(format, 1)
    with pytest.raises(ImageError, match="cut short"):
        read_image(whole[: len(whole) * 4 // 5])


def sound_jpeg(**options):
    return encoded(Image.fromarray(grainy((300, 401))), "JPEG", quality=95, **options)


JPEGS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}, {"subsampling": 1}]


@pytest.mark.parametrize("options", JPEGS, ids=str)
@pytest.mark.parametrize("at_least", [None, 30])
def test_a_jpeg_with_lost_data_is_refused(options, at_least):
    whole = sound_jpeg(**options)
    holes = [whole[:at] + bytes(size) + whole[at + size :] for at in range(2048, 20_000, 2048) for size in (512, 4096)]
    erased, unwritten = whole[:8192] + b"\xff" * 4096 + whole[12288:], whole[:-4096] + bytes(4096)
    for damaged in (*holes, erased, unwritten, whole[:8192] + b"\xff\xd9", whole[:8192] + whole[12288:], whole[:-40]):
        with pytest.raises(ImageError, match="damaged"):
            read_image(damaged, at_least)


@pytest.mark.parametrize("options", JPEGS, ids=str)
@pytest.mark.parametrize("scale", [1, 2, 4, 8])
def test_a_jpeg_with_all_its_data_gives_pillows_pixels(options, scale):
    whole = sound_jpeg(**options)
    (expected := Image.open(io.BytesIO(whole))).draft(None, (401 // scale, 300 // scale))
    padded, odd_header = whole[:-2] + bytes(3000) + whole[-2:], whole.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    for content in (whole, whole[:-1], whole[:-2], whole[:-2] + bytes(900), whole + b"a clip", padded, odd_header):
        assert np.array_equal(read_image(content, 300 // scale), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the memory as Linux does")
def test_want_of_memory_is_not_called_damage(tmp_path):
    image = Image.new("RGB", (3000, 3000))
    image.save(tmp_path / "a.jpg", progressive=True, subsampling=0)
    image.save(tmp_path / "b.png", compress_level=1)
    script = """if True:
        import re, resource, sys
        from fbn_runtime.data.images import ImageError, read_image
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + 20 * 10**6,) * 2)
        for path in sys.argv[1:]:
            try:
                read_image(path, 224)
            except ImageError as error:
                print(error)
    """
    output = subprocess.check_output([sys.executable, "-c", script, *tmp_path.iterdir()], text=True)
    assert output.splitlines() == ["needs more memory than is free"] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from([oriented(format, 6) for format in ("JPEG", "PNG", "WEBP", "TIFF")]), st.data())
def test_a_damaged_file_gives_pixels_or_an_image_error(whole, data):
    damaged = bytearray(whole)
    for _ in range(3):
        damaged[data.draw(st.integers(0, min(len(whole) - 1, 300)))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ImageError):
        assert Preprocessing(8).pixels(bytes(damaged)).shape == (8, 8, 3)


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from(["PNG", "BMP", "TIFF", "PPM"]))
def test_a_lossless_file_gives_the_arrays_input(height, width, format):
    array = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    read = Preprocessing(16).pixels
    assert np.array_equal(read(encoded(Image.fromarray(array), format)), read(array))


LARGE = [(1080, 1920), (1081, 1923), (480, 640), (100, 5000), (2999, 700)]


def grainy(shape):
    y, x = np.indices(shape)
    waves = np.dstack([np.sin(9 * x / shape[1]), np.cos(7 * y / shape[0]), x / shape[1]])
    return (128 + 60 * waves + np.random.default_rng(0).normal(0, 10, waves.shape)).astype(np.uint8)


@pytest.mark.parametrize("shape", LARGE, ids=["1080p", "odd", "never-halved", "one-side-halved", "tall"])
def test_a_large_picture_is_shrunk_alike_in_every_form(shape):
    rgb, read = grainy(shape), Preprocessing(224).pixels
    exact = np.asarray(Image.fromarray(rgb).resize((224, 224), Image.Resampling.BICUBIC), int)
    pixels, aliased = read(rgb), cv2.resize(rgb, (224, 224))
    assert np.abs(pixels - exact).mean() < np.abs(aliased - exact).mean() / 2
    framed, box = np.pad(rgb, ((3, 5), (7, 1), (0, 0))), Box(7, 3, 7 + shape[1], 3 + shape[0])
    for other in read(Image.fromarray(rgb)), read(rgb[..., ::-1].copy()[..., ::-1]), read(framed, box):
        assert np.array_equal(other, pixels)


@pytest.mark.parametrize("period", [2, 3, 4, 5])
@pytest.mark.parametrize("axis", [0, 1])
def test_stripes_too_fine_for_the_network_fade(period, axis):
    stripes = (128 + 100 * np.cos(2 * np.pi * np.indices((1080, 1920, 3))[axis] / period)).astype(np.uint8)
    assert Preprocessing(224).pixels(stripes).std() < stripes.std() / 4


@pytest.mark.parametrize("size", [32, 224])
def test_a_stored_shot_is_resized_as_when_its_vectors_were_stored(size):
    shot = Image.fromarray(grainy((SHORT_SIDE, LONG_SIDE)))
    released = shot.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=2.0)
    assert np.array_equal(Preprocessing(size).pixels(shot), released)


def test_blank_means_flat_but_for_noise():
    noise = np.random.default_rng(0).normal(0, 3, (64, 64, 3))
    flat = (noise + np.array([10, 60, 90])).astype(np.uint8)
    assert is_blank(flat)
    flat[30:33, 30:34] += 40  # a small, faint fish
    assert not is_blank(flat)
