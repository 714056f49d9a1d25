"""The API of `fbn-edge predict`, `enroll`, `list`, `rename`, `remove`, `history`, `undo` and `redo`.

Names travel in bodies, never in paths, since a name may be `..` or hold a slash.
"""

import asyncio
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, File, HTTPException, Response, UploadFile

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.inputs import Query
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.gallery import Change
from fbn_runtime.recognizer import Recognizer
from fbn_runtime.server import schemas
from fbn_runtime.server.batcher import Batcher
from fbn_runtime.server.pictures import ENROLLING, JPEG, THUMBNAIL, check_count, jpeg, read_upload


def gallery_routes(recognizer: Recognizer, batcher: Batcher) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["gallery"])
    gallery = recognizer.gallery

    @router.post(
        "/predict", response_model=list[schemas.Prediction | schemas.Unreadable], response_model_exclude_unset=True
    )
    async def predict(form: Annotated[schemas.PredictForm, File()]) -> Any:
        """Name what each photo shows, or its boxes show. An unreadable one gets an `error`, and the rest go on."""
        check_count(form.images, form.box)

        def read(upload: UploadFile) -> Query:
            content = read_upload(upload)
            return Query(content, [Boxed(content, Box.parse(box)) for box in form.box])

        answers = [asyncio.wrap_future(batcher.predict(partial(read, image), form.keep)) for image in form.images]
        predictions = zip(await asyncio.gather(*answers), form.images, strict=True)
        return [prediction.as_json() | {"path": image.filename} for prediction, image in predictions]

    @router.post("/enroll", response_model=schemas.Enrolment)
    def enroll(form: Annotated[schemas.EnrolForm, File()]) -> Any:
        """Teach a new class, or add photos to any class, or to "Not this"."""
        check_count(form.images, form.box)
        with ENROLLING:
            photos = map(read_upload, form.images)
            shots = [Boxed(photo, Box.parse(form.box[0])) if form.box else photo for photo in photos]
            return recognizer.enroll(form.target, shots, dry_run=form.dry_run).as_json()

    @router.get("/classes", response_model=list[schemas.Class])
    def classes() -> Any:
        """Every class, with its shots."""
        with gallery.database.transaction():
            photos = gallery.photos_by_class()
            return [asdict(info) | {"photos": photos.get(info.name, [])} for info in gallery.classes()]

    @router.get("/not-this")
    def not_this() -> schemas.NotThis:
        """The shots of what must get no label."""
        return schemas.NotThis(photos=[shot.id for shot in gallery.shots(NOT_THIS)])

    @router.get("/photos/{id}", **JPEG)
    def photo(id: str) -> Response:
        """A small picture of a shot, until it is removed."""
        if not gallery.classes_with(id) or (png := gallery.photo(id)) is None:
            raise HTTPException(404, f"There is no shot {id!r}.")
        return jpeg(png, THUMBNAIL, lasting=True)

    @router.post("/rename")
    def rename(request: schemas.Rename) -> schemas.Changed:
        """Give a class another name."""
        return _changed(gallery.rename(request.old, request.new, merge=request.merge))

    @router.post("/remove")
    def remove(request: schemas.Remove) -> schemas.Changed:
        """Remove a class, or some of its shots."""
        name, shots = request.target, request.shots
        return _changed(gallery.remove_shots(name, shots) if shots else gallery.remove(name))

    @router.get("/history", response_model=schemas.History)
    def history() -> Any:
        """The changes that can be undone, and those that can be redone."""
        with gallery.database.transaction():
            groups = {"changes": gallery.changes(), "undone": gallery.undone()}
        return {name: [change._asdict() for change in group] for name, group in groups.items()}

    @router.post("/undo")
    def undo(request: schemas.Undo | None = None) -> schemas.Undone:
        """Take back a change. Without `change` it is the last one, whoever made it."""
        return schemas.Undone(undone=gallery.undo(request.change if request else None))

    @router.post("/redo")
    def redo(request: schemas.Redo | None = None) -> schemas.Changed:
        """Bring back a change that was undone, as a new one."""
        return _changed(gallery.redo(request.change if request else None))

    return router


def _changed(change: Change | None) -> schemas.Changed:
    return schemas.Changed(changed=change is not None, change=change.number if change else None)
