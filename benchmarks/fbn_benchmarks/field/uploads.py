"""The server's peak memory, under the heaviest requests that its limits allow."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from PIL import ExifTags, Image

from fbn_benchmarks.field.client import Client, Reply
from fbn_benchmarks.field.service import service
from fbn_benchmarks.field.serving import TOKEN, connector
from fbn_runtime.cli.options import Device
from fbn_runtime.errors import FbnError

PHONE = (9248, 6936)


def peak_memory(device: Device) -> dict[str, float]:
    """One server takes each load in turn, so a figure is the peak so far."""
    with service(device, "serve", "--port", "0", "--token", TOKEN) as server:
        connect = connector(server)
        connect().get("/health")
        figures = {"MB idle": server.megabytes()}
        for name, requests in _loads():
            with ThreadPoolExecutor(len(requests)) as pool:
                for reply in pool.map(lambda request: request(connect()), requests):
                    if reply.status != 200 or b'"error"' in reply.body or b'"reason"' in reply.body:
                        raise FbnError(f"The server did not take {name}: {reply.body[:300]!r}")
            figures[f"MB at most, after {name}"] = server.megabytes("VmHWM")
    return figures


def _loads() -> Iterator[tuple[str, list[Callable[[Client], Reply]]]]:
    """Each image is about the largest of its kind that is taken, and must be turned upright."""
    predict = partial(_request, "/api/predict")
    enrol = partial(_request, "/api/enroll", name="a", dry_run="true")
    for name, image in {
        "a phone's 64-megapixel JPEGs": partial(_image, "RGB", PHONE, "JPEG"),
        "progressive ones": partial(_image, "RGB", PHONE, "JPEG", progressive=True),
        "47-megapixel transparent PNGs": partial(_image, "RGBA", (6850, 6850), "PNG", compress_level=1),
        "22-megapixel 16-bit PNGs": partial(_image, "I;16", (4680, 4680), "PNG", compress_level=1),
        "30-megapixel WebPs": partial(_image, "RGBA", (5500, 5500), "WEBP", method=0),
    }.items():
        two = [image()] * 2
        yield name, [predict(two), enrol(two), predict(two, box=["0,0,200,200", "0,0,9999,9999"])]

    largest = [_image("RGB", PHONE, "PNG", compress_level=1)] * 2
    full = [_image("RGB", (640, 480), "JPEG").ljust(10**6, b"\0")] * 100  # just small enough to stay in memory
    boxes = [f"0,0,{300 + number},400" for number in range(300)]
    at_once = [enrol(largest), predict(largest), *[predict(full)] * 4, *[predict(full[:1], box=boxes)] * 4]
    yield "64-megapixel PNGs, 100 MB uploads, 300 boxes and 110 more clients", at_once + [predict(full[:1])] * 110


def _request(path: str, images: list[bytes], **fields: str | list[str]) -> Callable[[Client], Reply]:
    return lambda client: client.upload(path, images, **fields)


def _image(mode: str, size: tuple[int, int], format: str, **options: Any) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.linear_gradient("L").convert(mode).resize(size, Image.Resampling.NEAREST)
    image.save(buffer := io.BytesIO(), format, exif=exif, **options)
    return buffer.getvalue()
