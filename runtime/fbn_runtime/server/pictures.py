"""Photos on their way in and out: the limits on uploads, and small JPEGs for the page."""

import io
from typing import Any

from fastapi import HTTPException, Response, UploadFile

from fbn_runtime.data.images import ImageSource, read_image, size_of
from fbn_runtime.errors import ImageError

MOST_IMAGES = 100
MOST_BOXES = 300  # in all of a request's images: each may wait in memory as a crop
MEGAPIXELS = 64  # a few kilobytes of PNG can unpack to more memory than a board has
THUMBNAIL = 320

# What a route that answers with `jpeg` tells OpenAPI.
JPEG: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/jpeg": {}}}}}


def check_count(uploads: list[UploadFile], boxes: list[str]) -> None:
    if len(uploads) > MOST_IMAGES:
        raise HTTPException(413, f"The request holds {len(uploads)} images; the limit is {MOST_IMAGES}.")
    if (total := len(uploads) * len(boxes)) > MOST_BOXES:
        raise HTTPException(413, f"The request's images hold {total} boxes in all; the limit is {MOST_BOXES}.")


def read_upload(upload: UploadFile) -> bytes:
    """Its bytes, which may be no image at all: the recognizer reports that in its own way."""
    content = upload.file.read()
    try:
        width, height = size_of(content)
    except ImageError:
        return content
    if width * height > MEGAPIXELS * 10**6:
        raise HTTPException(413, f"{upload.filename} is {width}×{height}; the limit is {MEGAPIXELS} megapixels.")
    return content


def jpeg(source: ImageSource, side: int, *, lasting: bool) -> Response:
    """At most `side` pixels long. A `lasting` picture is named by a hash, so a browser need never ask again."""
    image = read_image(source)
    image.thumbnail((side, side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=88)
    caching = "private, max-age=31536000, immutable" if lasting else "no-store"
    return Response(buffer.getvalue(), headers={"Cache-Control": caching}, media_type="image/jpeg")
