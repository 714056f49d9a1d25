"""A detector's shots, as scenes: from boxes, class folders or a gallery."""

import tempfile
from pathlib import Path

from fbn_runtime.console import Progress
from fbn_runtime.data.datasets import has_boxes, read_scenes
from fbn_runtime.data.images import read_image
from fbn_runtime.data.scenes import Label, Scene
from fbn_runtime.data.yolo import boxes_for
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery.photos import box_of
from fbn_runtime.head.prototypes import Prototype
from fbn_training.checkpoint import Checkpoint
from fbn_training.compressing.shots import balanced, read_shots
from fbn_training.data.scenes import LabelledScenes, scenes_by_class
from fbn_training.detection.session import RegionSession
from fbn_training.models.detector import Detector

MOST_SCENES = 100  # all their regions are held in memory


def open_session(
    checkpoint: Checkpoint, path: Path, seed: int, progress: Progress
) -> tuple[RegionSession, dict[str, Prototype]]:
    """With it come the base classes, as the device names them."""
    detector = checkpoint.detector
    with tempfile.TemporaryDirectory() as scratch:
        if has_boxes(path):
            data, known = LabelledScenes.read(read_scenes(path)), checkpoint.base.prototypes()
            chosen = balanced(scenes_by_class(data.names, data.scenes), MOST_SCENES)
            scenes = list(dict.fromkeys(scene for group in chosen.values() for scene in group))
        else:
            classes, known = read_shots(path, checkpoint.base, MOST_SCENES)
            files = {name: [_as_file(photo, scratch) for photo in photos] for name, photos in classes.items()}
            read = detector.preprocessing.read_each
            scenes = [_scene(name, photo, detector) for name, photos in files.items() for photo, _ in read(photos)]
        if not scenes:
            raise FbnError(f"{path} holds no usable shot. Nothing was written.")
        return RegionSession(detector, scenes, seed, progress), known


def _as_file(photo: Path | bytes, folder: str) -> Path:
    if isinstance(photo, Path):
        return photo
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(photo)
    return Path(file.name)


def _scene(name: str, photo: Path, detector: Detector) -> Scene:
    """With the box that the shot was given, or else its main object's."""
    if boxes := boxes_for(photo):
        return Scene(photo, tuple(Label(name, box) for box in boxes))
    copy = read_image(photo, detector.architecture.size)
    box = box_of(copy) or detector.look(detector.preprocessing.pixels(copy), None).main_box()
    return Scene(photo, (Label(name, box),))
