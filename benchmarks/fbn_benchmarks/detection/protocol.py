"""Which classes of a detection set are base, which arrive in each session, and with which boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fbn_runtime.data.datasets import held_out_split, read_scenes
from fbn_runtime.data.scenes import Scene, Scenes, labelled
from fbn_runtime.errors import FbnError

# COCO's names for the classes of PASCAL VOC, which are the paper's new ones.
VOC = (
    *("person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "boat", "bird", "cat"),
    *("dog", "horse", "sheep", "cow", "bottle", "chair", "couch", "potted plant", "dining table", "tv"),
)
USUAL_SESSIONS = 10


@dataclass(frozen=True)
class Protocol:
    """`pool` holds all training scenes, for the shots. `sessions` name the new classes that each brings."""

    base: Scenes
    pool: list[Scene]
    test: list[Scene]
    split: str
    sessions: list[list[str]]

    @classmethod
    def read(
        cls, data: Path, new: Sequence[str] = (), sessions: int | None = None, validate: bool = False
    ) -> "Protocol":
        """By default COCO's new classes are those of VOC, and another set's are its last quarter.

        A photo that shows a new class is left out of the base session. On COCO that would be most of them, so there,
        as in the literature, only those boxes are.
        """
        train = read_scenes(data)
        names = labelled(train.names, train.scenes)
        is_coco = set(VOC) < set(names)
        new = list(dict.fromkeys(new or (VOC if is_coco else names[-max(round(len(names) / 4), 1) :])))
        if odd := [name for name in new if name not in names]:
            raise FbnError(f"{data} has no box of {odd[0]!r}; its classes are {', '.join(names)}.")
        if not (base := [name for name in names if name not in new]):
            raise FbnError(f"{data} would have no base class left. Name fewer with --new.")
        if (sessions := sessions or min(USUAL_SESSIONS, len(new))) > len(new):
            raise FbnError(f"{sessions} sessions need as many new classes, and there are {len(new)}.")
        split = held_out_split(data)
        if split is None or (validate and split != "test"):
            raise FbnError(f"{data} needs a test or validation split beside its training one, and both for --validate.")
        split = "val" if validate else split
        scenes = [scene.only(base) for scene in train.scenes if is_coco or not scene.names.intersection(new)]
        groups = [[new[index] for index in group] for group in np.array_split(range(len(new)), sessions)]
        return cls(Scenes(tuple(base), scenes), train.scenes, read_scenes(data, split).scenes, split, groups)

    @property
    def new(self) -> list[str]:
        return [name for session in self.sessions for name in session]

    def draw(self, shots: int, seed: int) -> list[list[Scene]]:
        """For each session, scenes with `shots` boxes of each of its classes, or all that a class has.

        A scene gives all its boxes of a class or none, since one that is left out would be taught as something else.
        """
        order = np.random.default_rng(seed).permutation(len(self.pool))
        return [[scene for name in session for scene in self._shots(name, shots, order)] for session in self.sessions]

    def _shots(self, name: str, shots: int, order: np.ndarray) -> list[Scene]:
        showing = [scene for index in order if (scene := self.pool[index].only([name])).labels]
        chosen, room = [], shots
        for scene in showing:
            if len(scene.labels) <= room:
                chosen.append(scene)
                room -= len(scene.labels)
        return chosen or [Scene(showing[0].path, showing[0].labels[:shots])]
