"""The API of the watched source, and of the unknown sightings that it left."""

from typing import Any

from fastapi import APIRouter, HTTPException, Response

from fbn_runtime.errors import FbnError
from fbn_runtime.live.lookout import Lookout
from fbn_runtime.live.sightings import Sightings
from fbn_runtime.recognizer import Recognizer
from fbn_runtime.server import schemas
from fbn_runtime.server.pictures import ENROLLING, JPEG, THUMBNAIL, jpeg

PREVIEW = 960


def live_routes(lookout: Lookout) -> APIRouter:
    router = APIRouter(prefix="/api/live", tags=["live"])

    @router.get("", response_model=schemas.Live, response_model_exclude_unset=True)
    async def live() -> Any:
        """What the source shows now."""
        latest = lookout.watcher.latest
        return {
            "source": lookout.feed.source.name,
            "state": "ended" if lookout.has_ended else "watching" if latest else "waiting",
            "problem": lookout.problem,
            "frames": lookout.watcher.frames,
            "area": latest and latest[0].area,
            "seen": latest[1].as_json() if latest and latest[1] else None,
        }

    @router.get("/frame", **JPEG)
    def frame() -> Response:
        """The newest frame that was labelled, cropped as it was for the network."""
        if not (latest := lookout.watcher.latest):
            raise HTTPException(503, f"No frame is coming from {lookout.feed.source.name}.")
        return jpeg(latest[0].picture, PREVIEW, lasting=False)

    return router


def sighting_routes(sightings: Sightings, recognizer: Recognizer) -> APIRouter:
    router = APIRouter(prefix="/api/unknowns", tags=["unknowns"])

    @router.get("", response_model=list[schemas.Group])
    def groups() -> Any:
        """Sightings that have no name yet, in groups that look alike."""
        return [
            {"sightings": [{"id": each.id, "time": each.time} for each in group.sightings], "nearest": group.nearest}
            for group in sightings.groups()
        ]

    @router.get("/photos/{id}", **JPEG)
    def sighting(id: str) -> Response:
        """A small picture of a sighting."""
        try:
            return jpeg(sightings.find([id])[0].path, THUMBNAIL, lasting=True)
        except FbnError as error:
            raise HTTPException(404, f"There is no sighting {id!r}.") from error

    @router.post("/name", response_model=schemas.Enrolment)
    def name(request: schemas.Name) -> Any:
        """Enrol sightings as shots of a class, new or not."""
        with ENROLLING:
            found = sightings.find(request.ids)
            contents = {path: path.read_bytes() for path in {each.path for each in found}}
            return recognizer.enroll(request.target, [contents[each.path] for each in found]).as_json()

    @router.post("/discard")
    def discard(request: schemas.Discard) -> schemas.Changed:
        """Delete sightings. This cannot be undone."""
        return schemas.Changed(changed=bool(sightings.discard(request.ids)), change=None)

    return router
