"""What `Recognizer.predict` says of an image."""

from dataclasses import dataclass
from typing import Any

from fbn_runtime.data.boxes import Box
from fbn_runtime.detection.objects import Found
from fbn_runtime.head.classifier import Candidate


@dataclass(frozen=True)
class Prediction:
    """`label` is None for an unknown object, and `top` ranks the likeliest classes either way.

    `confidence` is the chance that `top[0]` is right. For an unreadable file, `error` says why. A detector gives all
    its `objects`, the surest first, and the other fields are then those of the first.
    """

    path: str | None
    label: str | None = None
    confidence: float = 0.0
    top: tuple[Candidate, ...] = ()
    error: str | None = None
    objects: tuple[Found, ...] | None = None

    @classmethod
    def of_scene(cls, path: str | None, objects: tuple[Found, ...]) -> "Prediction":
        if not objects:
            return cls(path, objects=())
        return cls(path, objects[0].label, objects[0].confidence, objects[0].top, objects=objects)

    @property
    def box(self) -> Box | None:
        return self.objects[0].box if self.objects else None

    def as_json(self) -> dict[str, Any]:
        if self.error:
            return {"path": self.path, "error": self.error}
        if self.objects is None:
            return {"path": self.path} | _answer(self)
        objects = [_answer(found) | {"box": list(found.box)} for found in self.objects]
        return {"path": self.path} | _answer(self) | {"box": self.box and list(self.box), "objects": objects}


def _answer(each: Prediction | Found) -> dict[str, Any]:
    top = [{"label": label, "score": round(score, 4)} for label, score in each.top]
    return {"label": each.label, "confidence": round(each.confidence, 4), "top": top}
