"""The bodies of requests and answers, as OpenAPI describes them."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import UploadFile
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from fbn_runtime.data.boxes import Box
from fbn_runtime.data.names import NOT_THIS

NAME_LETTERS = 200

NewName = Annotated[str, Field(max_length=NAME_LETTERS)]
Ids = Annotated[list[str], Field(min_length=1)]
Uploads = Annotated[list[UploadFile], Field(description="One or more photos.")]
BoxText = Annotated[str, AfterValidator(lambda text: Box.parse(text) and text), Field(examples=["40,30,220.5,160"])]
Edges = Annotated[list[float], Field(description="Left, top, right and bottom, in pixels of the upright photo.")]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid")  # or a misspelt `shots` would remove a whole class


class Target(Request):
    name: str | None = Field(None, description="The class.")
    unknown: bool = Field(False, description='In place of `name`: "Not this", the shots of what must get no label.')

    @model_validator(mode="after")
    def _has_one(self) -> "Target":
        if self.unknown == (self.name is not None):  # or a forgotten name would pass for "Not this"
            raise ValueError("send either name or unknown")
        return self

    @property
    def target(self) -> str:
        return NOT_THIS if self.name is None else self.name


class PredictForm(Request):
    images: Uploads
    box: list[BoxText] = Field([], description="Name what is in these boxes of each photo.")
    keep: float | None = Field(None, gt=0, le=1, description="In place of the server's --keep.")


class EnrolForm(Target):
    name: NewName | None = None
    images: Uploads
    box: list[BoxText] = Field([], max_length=1, description="Where the object is in each photo.")
    dry_run: bool = Field(False, description="Give the same report, and change nothing.")


class Rename(Request):
    old: str
    new: NewName
    merge: bool = Field(False, description="If `new` is a class already, join the two.")


class Remove(Target):
    shots: Ids | None = Field(None, description="Remove only the shots with these ids.")


class Undo(Request):
    change: int | None = Field(None, description="Undo only this change: refuse if another has come since.")


class Redo(Request):
    change: int | None = Field(None, description="In place of the one that was undone last.")


class Discard(Request):
    ids: Ids


class Name(Target):
    name: NewName | None = None
    ids: Ids


class Failure(BaseModel):
    error: str


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Limits(BaseModel):
    """Of one request, and for `megapixels`, of each of its images."""

    megabytes: int
    images: int
    boxes: int
    megapixels: int
    name_letters: int


class Status(BaseModel):
    model: str
    backend: str
    precision: str
    revision: str = Field(description="Differs whenever the gallery has changed.")
    undo: str | None = Field(description="What undoing would take back.")
    live: bool = Field(description="Whether a source is being watched.")
    unknowns: str | None = Field(description="Differs whenever the sightings have. Null if none are kept.")
    limits: Limits


class Class(BaseModel):
    name: str
    shots: int
    base: bool
    photos: list[str] = Field(description="The ids of its shots.")


class NotThis(BaseModel):
    photos: list[str] = Field(description="The ids of its shots.")


class Candidate(BaseModel):
    label: str
    score: float


class Naming(BaseModel):
    label: str | None = Field(description="Null for an unknown object.")
    confidence: float = Field(description="The chance that the first of `top` is right.")
    top: list[Candidate]


class Detection(Naming):
    box: Edges


class Answer(Naming):
    """`objects` are the given boxes in their order, or a detector's, the surest first. The rest repeat the first."""

    box: Edges | None = None
    objects: list[Detection] | None = None


class Prediction(Answer):
    path: str | None = Field(description="The upload's file name.")


class Unreadable(Failure):
    path: str | None


class Skipped(BaseModel):
    source: str
    reason: str


class Shared(BaseModel):
    source: str
    other: str | None = Field(description='Null for "Not this".')


class Enrolment(BaseModel):
    """Images go by their places in the request, as "image 1" and so on, since phones give them all one name."""

    name: str | None = Field(description='Null for "Not this".')
    shots: int = Field(description="The class's count afterwards.")
    taken: list[str]
    duplicates: list[str]
    skipped: list[Skipped]
    shared: list[Shared] = Field(description="Taken, though another class has the same photo.")
    outliers: list[str] = Field(description="Taken, though they disagree with the other shots.")
    nearest: Candidate | None = Field(description="The class most likely to be confused with this one.")
    notices: list[str] = Field(description="Why the class may be named less surely than expected, and what helps.")
    ids: list[str] = Field(description="Of the shots that were taken.")
    change: int | None = Field(description="The number of the change that stored them, for undoing.")


class Changed(BaseModel):
    changed: bool
    change: int | None = Field(default=None, description="Its number, for undoing, if it changed the gallery.")


class Change(BaseModel):
    number: int
    summary: str


class History(BaseModel):
    changes: list[Change] = Field(description="What undoing would take back, in that order.")
    undone: list[Change] = Field(description="What redoing would bring back, in that order.")


class Undone(BaseModel):
    undone: str


class Live(BaseModel):
    source: str
    state: Literal["watching", "waiting", "ended"]
    problem: str | None
    frames: int = Field(description="How many have been labelled.")
    area: Edges | None = Field(description="The part of the source's frames that is watched.")
    seen: Answer | None = Field(description="The steady answer, once there is one.")


class Sighting(BaseModel):
    id: str
    time: datetime


class Group(BaseModel):
    sightings: list[Sighting]
    nearest: str | None = Field(description="The class that they look most like.")
