"""From a detector's checkpoint and a few boxes of new classes to a new checkpoint."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fbn_runtime.console import Progress
from fbn_runtime.data.datasets import has_boxes, read_scenes
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.images import read_image
from fbn_runtime.data.scenes import Label, Scene
from fbn_runtime.data.yolo import boxes_for
from fbn_runtime.errors import FbnError
from fbn_runtime.gallery import Gallery
from fbn_runtime.gallery.photos import box_of
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.fitting import spread
from fbn_runtime.head.prototypes import Prototype
from fbn_training.compressing.carrying import carry
from fbn_training.compressing.session import Compressor
from fbn_training.compressing.shots import known_classes, stored_copy
from fbn_training.detection.checkpoint import DetectorCheckpoint
from fbn_training.detection.compressing import Session
from fbn_training.detection.network import Detector
from fbn_training.detection.rows import with_rows
from fbn_training.detection.training import Labelled
from fbn_training.distributed import ALONE
from fbn_training.recipe import DETECTOR_RATE
from fbn_training.tuning import Tuned, check_tuning, drift, with_session

T = TypeVar("T")

MOST_SCENES = 100  # all their regions are held in memory


def tune_detector(
    source: Path,
    shots: Path,
    out: Path,
    fusion: str,
    rate: float | None,
    seed: int,
    base_data: Path | None,
    progress: Progress,
) -> Tuned:
    """As `tune`. `shots` may also be COCO or YOLO boxes, and new classes join the base classes."""
    if base_data:
        raise FbnError(
            "A detector's base classes are carried through its shots, and not fitted again. Leave out --data."
        )
    check_tuning(source, shots, out, rate)
    old, rate = DetectorCheckpoint.load(source), rate or DETECTOR_RATE
    originals = [weight.detach().to(ALONE.device, copy=True) for weight in old.detector.tuned_weights]
    detector, base = old.detector.to(ALONE.device), old.base
    with tempfile.TemporaryDirectory() as folder:
        scenes, known = _read_shots(shots, detector, base, Path(folder))
        if not scenes:
            raise FbnError(f"{shots} holds no usable shot. Nothing was written.")
        session = Session(detector, scenes, seed, progress)

    base = with_rows(base, session, known)
    compressor, before = Compressor(fusion, rate, old.importance), session.probes()
    learnt = {name: row for name, row in base.prototypes().items() if name not in old.base.names}
    compressor.learn(session, session.task(base.calibration, known | learnt))
    base = carry(base, before, session.probes())
    run = with_session(old.run, session.names, fusion, rate, seed)
    replace(old, base=base, run=run, importance=compressor.importance).save(out)
    return Tuned(len(session.names), len(set(session.names)), drift(session.weights, originals), None)


def _read_shots(
    path: Path, detector: Detector, base: BaseStatistics, scratch: Path
) -> tuple[list[Scene], dict[str, Prototype]]:
    """The scenes that have a box, and the base classes as the device names them."""
    if has_boxes(path):
        data = Labelled.read(read_scenes(path))
        showing = {name: [scene for scene in data.scenes if scene.only([name]).labels] for name in data.names}
        return list(dict.fromkeys(scene for _, scene in _shared(showing))), base.prototypes()
    if path.is_dir():
        read = detector.preprocessing.read_each
        classes = {name: [photo for photo, _ in read(photos)] for name, photos in class_folders(path).items()}
        return [_scene(name, photo, detector) for name, photo in _shared(classes)], base.prototypes()
    with closing(Gallery(path, base.names)) as gallery, gallery.database.transaction():
        for _, photo in (stored := _shared(gallery.photos_by_class())):
            stored_copy(gallery, photo)
            (scratch / photo).write_bytes(gallery.photo(photo) or b"")
        return [_scene(name, scratch / photo, detector) for name, photo in stored], known_classes(gallery, base)


def _shared(classes: Mapping[str, Sequence[T]]) -> list[tuple[str, T]]:
    """About `MOST_SCENES` at most, shared equally among the classes, and at least one of each."""
    total = sum(map(len, classes.values()))
    most = max(MOST_SCENES // len(classes), 1) if total > MOST_SCENES else total
    chosen = [(name, each) for name, shots in classes.items() for each in spread(shots, most)]
    if len(chosen) < total:
        logging.getLogger("fbn").info("Of %d photos, %d are used.", total, len(chosen))
    return chosen


def _scene(name: str, photo: Path, detector: Detector) -> Scene:
    """With the box that the shot was given, or else its main object's."""
    if boxes := boxes_for(photo):
        return Scene(photo, tuple(Label(name, box) for box in boxes))
    copy = read_image(photo, detector.design.size)
    box = box_of(copy) or detector.look(detector.preprocessing.pixels(copy), None).main_box()
    return Scene(photo, (Label(name, box),))
