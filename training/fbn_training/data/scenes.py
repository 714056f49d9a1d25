"""Photos with boxes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.scenes import Scene, Scenes, labelled
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.tensor_file import digest

MOST_HELD_OUT = 200


@dataclass(frozen=True)
class LabelledScenes:
    """The scenes that can be read, and the classes that have a box in them."""

    names: list[str]
    scenes: list[Scene]

    @classmethod
    def read(cls, data: Scenes, progress: Progress = quietly) -> "LabelledScenes":
        readable = {path for path, _ in Preprocessing(8).read_each([scene.path for scene in data.scenes], progress)}
        scenes = [scene for scene in data.scenes if scene.path in readable]
        if not (names := labelled(data.names, scenes)):
            raise FbnError(f"None of the {len(scenes)} readable images has a box, so there is nothing to learn.")
        return cls(names, scenes)

    def __len__(self) -> int:
        return len(self.scenes)

    def fingerprint(self) -> str:
        return digest([self.names, [(scene.path.stat().st_size, scene.labels) for scene in self.scenes]], {})

    def split(self, share: float) -> tuple[list[Scene], list[Scene]]:
        """The scenes to train on, and evenly spaced ones to hold out. No class is held out altogether."""
        count = min(int(share * len(self)), MOST_HELD_OUT)
        held = set(self.scenes[len(self) // count - 1 :: len(self) // count]) if count else set()
        trained = set(labelled(self.names, (scene for scene in self.scenes if scene not in held)))
        held = {scene for scene in held if trained.issuperset(label.name for label in scene.labels)}
        return [scene for scene in self.scenes if scene not in held], [scene for scene in self.scenes if scene in held]


def scenes_by_class(names: Iterable[str], scenes: Sequence[Scene]) -> dict[str, list[Scene]]:
    """Those that have a box of each of `names`."""
    return {name: [scene for scene in scenes if scene.only([name]).labels] for name in names}
