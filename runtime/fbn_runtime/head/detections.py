"""What the head gives: a `Detection` for each object, and a `Prediction` that holds those of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fbn_runtime.data.boxes import Box


class Candidate(NamedTuple):
    label: str
    score: float


class Detection(NamedTuple):
    """`label` is None for an unknown object, and `top` ranks the likeliest classes either way.

    `confidence` is the chance that `top[0]` is right; for a detector, also that the box overlaps the object by half or
    more. `box` is None for an object that fills the photo.
    """

    label: str | None
    confidence: float
    top: tuple[Candidate, ...]
    box: Box | None = None

    def as_json(self) -> dict[str, Any]:
        top = [{"label": label, "score": round(score, 4)} for label, score in self.top]
        box = {"box": list(self.box)} if self.box else {}
        return {"label": self.label, "confidence": round(self.confidence, 4), "top": top, **box}


@dataclass(frozen=True)
class Prediction:
    """`label`, `confidence`, `top` and `box` are the first detection's. For an unreadable file, `error` says why.

    `objects` are the detections in `area`, with boxes in pixels. They are None for a photo that was named as a whole,
    and empty if nothing is there.
    """

    path: str | None
    label: str | None = None
    confidence: float = 0.0
    top: tuple[Candidate, ...] = ()
    error: str | None = None
    objects: tuple[Detection, ...] | None = None
    area: Box | None = field(default=None, repr=False)

    @classmethod
    def of(cls, path: str | None, detections: Sequence[Detection], area: Box | None = None) -> "Prediction":
        if not detections:
            return cls(path, objects=(), area=area)
        first = detections[0]
        objects = first.box and tuple(each._replace(box=each.box and each.box.rounded(1)) for each in detections)
        return cls(path, first.label, first.confidence, first.top, None, objects, area)

    @property
    def detections(self) -> tuple[Detection, ...]:
        """The objects, or the one that fills the photo."""
        if self.objects is None and not self.error:
            return (Detection(self.label, self.confidence, self.top),)
        return self.objects or ()

    @property
    def box(self) -> Box | None:
        return self.objects[0].box if self.objects else None

    def as_json(self) -> dict[str, Any]:
        if self.error:
            return {"path": self.path, "error": self.error}
        record = {"path": self.path} | Detection(self.label, self.confidence, self.top).as_json()
        if self.objects is None:
            return record
        return record | {"box": self.box and list(self.box), "objects": [each.as_json() for each in self.objects]}
