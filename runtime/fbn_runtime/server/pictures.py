"""Photos on their way in and out: the limits on uploads, and small JPEGs for the page."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException, Response, UploadFile

from fbn_runtime.data.images import FILE_COPIES, ImageSource, memory_for, read_image
from fbn_runtime.errors import ImageError
from fbn_runtime.server.budgets import Budget

MOST_IMAGES = 100
MOST_BOXES = 300  # in all of a request's images: each may wait in memory as a crop
MEGAPIXELS = 65  # a phone's "64 megapixels" are a few more
LONGEST_SIDE = 65_535  # as JPEG's; each row costs memory too
DECODING_BYTES = 620 * 10**6  # for all uploads at once: a few kilobytes of PNG can unpack to more than a board has
THUMBNAIL = 320

ENROLLING = threading.Lock()  # one at a time, as each holds its files in memory
_DECODING, _SHRINKING = Budget(DECODING_BYTES), threading.Semaphore(2)

# What a route that answers with `jpeg` tells OpenAPI.
JPEG: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}


def check_count(uploads: list[UploadFile], boxes: list[str]) -> None:
    if len(uploads) > MOST_IMAGES:
        raise HTTPException(413, f"The request holds {len(uploads)} images; the limit is {MOST_IMAGES}.")
    if (total := len(uploads) * len(boxes)) > MOST_BOXES:
        raise HTTPException(413, f"The request's images hold {total} boxes in all; the limit is {MOST_BOXES}.")


def read_upload(upload: UploadFile) -> bytes:
    """Its bytes, which may be no image at all: the recognizer reports that in its own way."""
    with upload.file:
        return upload.file.read()


@contextmanager
def admitted(source: ImageSource, at_least: int | None) -> Iterator[None]:
    """Wait for the memory to decode an upload. One that is too large raises an `ImageError`, as a damaged one does."""
    if not isinstance(source, bytes):
        yield
        return
    with _DECODING.holding(FILE_COPIES * len(source)):
        (width, height), needed = memory_for(source, at_least)
    if width * height > MEGAPIXELS * 10**6 or max(width, height) > LONGEST_SIDE:
        raise ImageError(f"is {width}×{height}; the limit is {MEGAPIXELS} megapixels, and {LONGEST_SIDE} pixels a side")
    if needed > DECODING_BYTES:
        raise ImageError(
            f"would take {needed // 10**6} MB to decode; the limit is {DECODING_BYTES // 10**6}. Send it as a JPEG"
        )
    with _DECODING.holding(needed):
        yield


def jpeg(source: ImageSource, side: int, *, lasting: bool) -> Response:
    """At most `side` pixels long. A `lasting` picture is named by a hash, so a browser need never ask again."""
    with _SHRINKING:
        image = read_image(source)
        image.thumbnail((side, side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=88)
    caching = "private, max-age=31536000, immutable" if lasting else "no-store"
    return Response(buffer.getvalue(), headers={"Cache-Control": caching}, media_type="image/jpeg")
