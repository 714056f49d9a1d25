"""What an enrolment did, and what the user should know about the shots."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fbn_runtime.data.names import as_label
from fbn_runtime.gallery.history import Change
from fbn_runtime.head.classifier import Head
from fbn_runtime.head.detections import Candidate
from fbn_runtime.head.looks import chunks_of
from fbn_runtime.head.prototypes import Prototype, Table
from fbn_runtime.head.whitening import unit

USUAL_SHARE = 0.99  # a further shot disagrees with its class if it scores under this share of known objects


class Skipped(NamedTuple):
    source: str
    reason: str


class Shared(NamedTuple):
    """A shot that was taken, though the class `other` has the same photo."""

    source: str
    other: str


@dataclass
class Enrolment:
    """Images go by their paths, or as "image 1" and so on. `shots` is the class's count afterwards.

    `outliers` were taken, but disagree with the other shots. `nearest` is the class most like this one.
    `notices` say why the class may be named less surely than the user expects, and what helps.
    `ids` are those of the shots `taken`, and `change` is the one that stored them.
    """

    name: str
    shots: int = 0
    taken: list[str] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    shared: list[Shared] = field(default_factory=list)
    outliers: list[str] = field(default_factory=list)
    nearest: Candidate | None = None
    notices: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    change: Change | None = field(default=None, compare=False)  # a dry run gives an equal report

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "name": as_label(self.name),
            "skipped": [skip._asdict() for skip in self.skipped],
            "shared": [{"source": source, "other": as_label(other)} for source, other in self.shared],
            "nearest": self.nearest and self.nearest._asdict(),
            "change": self.change and self.change.number,
        }


def why_nothing(reports: Sequence[Enrolment]) -> str:
    skipped = [skip for report in reports for skip in report.skipped]
    if not skipped:
        return "no image was found"
    if len(skipped) <= 5:
        return "; ".join(f"{skip.source} {skip.reason}" for skip in skipped)
    reasons = Counter(skip.reason.partition(" (")[0] for skip in skipped)
    return f"{len(skipped)} skipped: " + "; ".join(f"{count} × {reason}" for reason, count in reasons.most_common())


def review(reports: Sequence[Enrolment], vectors: Mapping[str, np.ndarray], head: Head, *, finds_boxes: bool) -> None:
    """Fill in `outliers`, `nearest` and `notices`, from each class's new (shots, views, D) and the earlier head."""
    whitened = {name: _upright_and_mean(shots, head) for name, shots in vectors.items()}
    newcomers = Table(head.calibration.noise, head.calibration.width)
    for name, shots in whitened.items():
        if name not in head.table:
            newcomers.put(name, Prototype.of(shots[:, 1:]))
    for report in reports:
        if report.taken:
            shots = whitened[report.name]
            odd = _against_class(shots, report.name, head) if report.name in head.table else _against_each_other(shots)
            report.outliers = [source for source, is_odd in zip(report.taken, odd, strict=True) if is_odd]
            report.nearest = _nearest(shots[:, 0].mean(0), report.name, [head.table, newcomers])
            if not finds_boxes:  # a detector was calibrated against the background
                report.notices += _notices(vectors[report.name], report.name, head)


def _upright_and_mean(vectors: np.ndarray, head: Head) -> np.ndarray:
    """Of each shot's whitened views: (shots, 2, D). A few shots at a time, to keep memory flat."""
    parts = map(head.calibration.whitening, chunks_of(vectors))
    return np.concatenate([np.stack([part[:, 0], part.mean(1)], 1) for part in parts])


def _notices(vectors: np.ndarray, name: str, head: Head) -> Iterator[str]:
    if not head.space.reference:
        yield (
            "This model does not know how unrelated photos score, so its answers lean to unknown. "
            "Export it with --strangers DIR, or use a ready model: fbn-export fast."
        )
    if (head.space.reference or head.space.base) and head.space.is_far(vectors):
        yield (
            "These shots are unlike all the photos that the model was fitted on, so only very like photos get their "
            "label. Add more varied shots, or export with --strangers DIR of other things from the same camera."
        )
    if name not in head.table and len(head.space.unlike(vectors)) == 1:
        yield 'There is only one view of this class. Others, and "not this" photos of look-alikes, make it surer.'


def _against_class(shots: np.ndarray, name: str, head: Head) -> np.ndarray:
    """Those that none of its looks would take."""
    rows = head.table.classes[name]
    least = [head.calibration.threshold(head.table.photos(row), USUAL_SHARE) for row in rows]
    return (shots[:, 0] @ head.table.rows(name).T < least).all(1)


def _against_each_other(shots: np.ndarray) -> np.ndarray:
    """Compare each shot's likeness to the rest with the usual likeness. Two shots cannot outvote each other."""
    if len(shots) < 3:
        return np.zeros(len(shots), bool)
    vectors = unit(shots[:, 1])
    likeness = (vectors * unit(vectors.sum(0) - vectors)).sum(1)
    usual = np.median(likeness)
    return likeness < usual - np.clip(1 - usual, 0.02, 0.75 * abs(usual))


def _nearest(query: np.ndarray, name: str, tables: Sequence[Table]) -> Candidate | None:
    candidates: list[Candidate] = []
    for table in tables:
        indices, scores = table.rank(query[None])
        candidates += map(Candidate, (table.names[index] for index in indices[0]), scores[0].tolist())
    return max((other for other in candidates if other.label != name), key=lambda other: other.score, default=None)
