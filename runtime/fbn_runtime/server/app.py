"""The application: its routes, its page, and its failures in the user's words."""

import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import python_multipart  # noqa: F401 (FastAPI's own complaint would not name the extra)
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from fbn_runtime.errors import FbnError
from fbn_runtime.gallery.database import GalleryDamaged, GalleryUnwritable
from fbn_runtime.live.lookout import Lookout
from fbn_runtime.live.sightings import Sightings
from fbn_runtime.recognizer import Recognizer
from fbn_runtime.server import schemas
from fbn_runtime.server.batcher import Batcher
from fbn_runtime.server.gallery_routes import gallery_routes
from fbn_runtime.server.guard import UPLOAD_BYTES, Access, Guard, refusal
from fbn_runtime.server.live_routes import live_routes, sighting_routes
from fbn_runtime.server.pictures import MEGAPIXELS, MOST_BOXES, MOST_IMAGES, admitted

PAGE = Path(__file__).with_name("page")
LIMITS = schemas.Limits(
    megabytes=UPLOAD_BYTES // 10**6,
    images=MOST_IMAGES,
    boxes=MOST_BOXES,
    megapixels=MEGAPIXELS,
    name_letters=schemas.NAME_LETTERS,
)
DESCRIPTION = (
    f"Teach a camera new classes from a few photos. An upload may hold {LIMITS.images} images and {LIMITS.megabytes}"
    f" MB, and each image {LIMITS.megapixels} megapixels."
)

mimetypes.add_type("text/javascript", ".js")  # some systems say text/plain, which a browser will not run


def create_app(
    recognizer: Recognizer, access: Access, sightings: Sightings | None = None, lookout: Lookout | None = None
) -> FastAPI:
    """Routes for `sightings` and for the `lookout` exist only if those do. The app starts and stops the latter."""
    recognizer.predict(recognizer.bundle.probe_pixels[0])  # from here on it is ready: a new model embeds the shots now
    batcher = Batcher(recognizer)
    recognizer.intake.admit = admitted

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with batcher, lookout or nullcontext():
            yield

    app = FastAPI(
        title="fbn",
        description=DESCRIPTION,
        version="1",
        lifespan=lifespan,
        dependencies=[Depends(_refuse_query)],
        docs_url=None,  # both load scripts from the internet
        redoc_url=None,
        responses={"4XX": {"model": schemas.Failure}, "5XX": {"model": schemas.Failure}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(gallery_routes(recognizer, batcher))
    if lookout:
        app.include_router(live_routes(lookout))
    if sightings:
        app.include_router(sighting_routes(sightings, recognizer))

    @app.get("/health", tags=["server"], openapi_extra={"security": []})
    async def health() -> schemas.Health:
        """Answers once the model and the gallery are loaded. It needs no token."""
        return schemas.Health()

    @app.get("/api/status", tags=["server"])
    def status() -> schemas.Status:
        """What is running, its limits, and marks that change when there is something new to fetch."""
        return schemas.Status(
            model=recognizer.bundle.source,
            backend=recognizer.backend.name,
            precision=recognizer.backend.precision,
            revision="{}/{}".format(*recognizer.gallery.revision()),
            undo=recognizer.gallery.last_change(),
            live=lookout is not None,
            unknowns=str(hash(tuple(sighting.id for sighting in sightings.all()))) if sightings else None,
            limits=LIMITS,
        )

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    app.mount("/page", StaticFiles(directory=PAGE))
    for kind in (HTTPException, RequestValidationError, FbnError, OSError):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Guard, access=access)
    if access.token:
        _describe_token(app)
    return app


async def _refuse_query(request: Request) -> None:
    """No route reads one, and a `?dry_run=true` that is passed over would enrol."""
    if request.method == "POST" and request.query_params:
        raise HTTPException(422, f"Send {', '.join(request.query_params)} in the request's body, not in its URL.")


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors()[:10])
        return refusal(HTTPException(422, " ".join(faults)))
    if isinstance(error, HTTPException):
        return refusal(error)
    is_ours = isinstance(error, GalleryDamaged | GalleryUnwritable | OSError)
    return refusal(HTTPException(503 if is_ours else 400, str(error)))


def _describe_token(app: FastAPI) -> None:
    """The guard checks it before FastAPI sees a request, so FastAPI must be told."""
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
