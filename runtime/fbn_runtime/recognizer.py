"""The runtime's front door: enrol classes, and name what a photo shows."""

import itertools
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from fbn_runtime.backends import Backend, open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.images import ImageSource, path_of
from fbn_runtime.data.names import class_name
from fbn_runtime.detection.objects import KEEP as DETECTOR_KEEP
from fbn_runtime.detection.objects import find_objects, in_pixels
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.gallery import Gallery, Revision
from fbn_runtime.gallery.derived import Derived
from fbn_runtime.gallery.enrolment import Enrolment, Shared, Skipped, review, why_nothing
from fbn_runtime.gallery.head_cache import LiveHead
from fbn_runtime.gallery.photos import Boxed, Photo, cut_out, encode, shrink
from fbn_runtime.gallery.shots import embed_shot
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.classifier import KEEP, Decision
from fbn_runtime.pipeline import Batch, Images, each_image, embed_batches
from fbn_runtime.prediction import Prediction
from fbn_runtime.preprocessing import is_blank, read_ahead

Shots: TypeAlias = ImageSource | Boxed | Iterable[ImageSource | Boxed]


class _Shot(NamedTuple):
    photo: Photo
    path: str | None
    vectors: np.ndarray


class Recognizer:
    """A bundle and a gallery. Threads may share one, and it sees other processes' changes on its next call.

    An image is a path, bytes, a Pillow image or an RGB `uint8` array; a folder stands for its images.
    `keep` is the share of known objects that should get a label, or for a detector 1 − the least confidence
    of a box. `crop` is the region of each image to use.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Bundle = "model.fbn",
        gallery: str | os.PathLike[str] = "gallery.db",
        backend: str | Backend = "auto",
        *,
        keep: float | None = None,
        crop: tuple[int, int, int, int] | None = None,
        progress: Progress = quietly,
    ) -> None:
        if keep is not None and not 0 < keep <= 1:
            raise FbnError(f"keep is {keep}; expected a share above 0 and at most 1.")
        self.crop, self._progress = crop and Box(*crop), progress
        self.bundle = model if isinstance(model, Bundle) else Bundle.load(model)
        self.keep = keep or (DETECTOR_KEEP if self.bundle.region_graph else KEEP)
        self.gallery = Gallery(gallery, self.bundle.base_classes)
        self.gallery.revision()  # a damaged one is reported before the backend takes its time
        self.backend = open_backend(backend, self.bundle) if isinstance(backend, str) else backend
        self._head = LiveHead(self.bundle, self.gallery, self.backend, progress)
        self._lock = threading.Lock()

    def __enter__(self) -> "Recognizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.gallery.close()

    def embed(self, images: Images) -> np.ndarray:
        """The network's unit-length vectors (N, D), before whitening."""
        vectors = [np.empty((0, self.bundle.width), np.float32)]
        for batch in self._batches(images):
            for source, view in batch.images:
                if isinstance(view, ImageError):
                    raise _named(source, view)
            vectors.append(batch.vectors)
        return np.concatenate(vectors)

    def classify(self, embeddings: np.ndarray) -> list[Decision]:
        """The head alone, on what `embed` gave."""
        with self._lock:
            return self._head.current().decide(embeddings, self.keep)

    def predict(self, images: Images) -> list[Prediction]:
        return list(self.predict_each(images))

    def predict_each(self, images: Images) -> Iterator[Prediction]:
        """`predict`, a few images at a time, so that memory stays flat however many there are."""
        for batch in self._batches(images):
            yield from self.judge(batch)

    def judge(self, batch: Batch) -> Iterator[Prediction]:
        """`predict` for images that have been embedded, by the gallery as it is now."""
        regions = iter(batch.regions)
        decisions = iter(self.classify(batch.vectors) if len(batch.vectors) and not batch.regions else ())
        for source, view in batch.images:
            if isinstance(view, ImageError):
                if not isinstance(source, bytes) and path_of(source) is None:
                    raise _named(source, view)  # the program's mistake, which must not pass for "unknown"
                yield Prediction(path_of(source), error=str(view))
            elif batch.regions:
                with self._lock:
                    objects = find_objects(next(regions), self._head.current(), self.keep)
                yield Prediction.of_scene(
                    path_of(source), () if is_blank(view.pixels) else in_pixels(objects, view.area)
                )
            else:
                decision = next(decisions)
                label, confidence = (None, 0.0) if is_blank(view.pixels) else (decision.label, decision.confidence)
                yield Prediction(path_of(source), label, confidence, decision.top)

    def calibration(self) -> Calibration:
        """The head's, once that has caught up with the gallery."""
        with self._lock:
            return self._head.current().calibration

    def revision(self) -> Revision:
        """Of the gallery, when the head last caught up with it."""
        return self._head.revision

    def enroll(self, name: str, images: Shots, *, dry_run: bool = False) -> Enrolment:
        """Add shots to a class, making it if it is new. With no usable image, raises and changes nothing."""
        return self.enroll_classes({name: images}, dry_run=dry_run)[0]

    def enroll_classes(self, classes: Mapping[str, Shots], *, dry_run: bool = False) -> list[Enrolment]:
        """`enroll` for several classes, as one change."""
        sources: dict[str, list[ImageSource | Boxed]] = {}
        for name, images in classes.items():
            sources.setdefault(class_name(name), []).extend(each_image(images))  # type: ignore[arg-type]
        reports = {name: Enrolment(name) for name in sources}
        shots = self._take(sources, reports)
        if not any(report.taken or report.duplicates for report in reports.values()):
            raise FbnError(f"There is no usable image ({why_nothing(list(reports.values()))}). Nothing was changed.")

        vectors = {name: np.stack([shot.vectors for shot in taken]) for name, taken in shots.items()}
        with self._lock:
            review(list(reports.values()), vectors, self._head.current(save=False))
            if shots and not dry_run:
                self._store(shots)
                if not self._head.current().calibration.can_reject:
                    logging.getLogger("fbn").warning(
                        "Until a class has two unlike shots, only blank frames are unknown."
                    )
        return list(reports.values())

    def _take(
        self, sources: Mapping[str, list[ImageSource | Boxed]], reports: Mapping[str, Enrolment]
    ) -> dict[str, list[_Shot]]:
        """Read and embed the shots that are usable and new, and report on each."""
        known = {name: {shot.id for shot in self.gallery.shots(name)} for name in sources}
        places = [(name, number) for name, images in sources.items() for number in range(1, len(images) + 1)]
        copies = read_ahead(self._copy, itertools.chain(*sources.values()))
        shots: dict[str, list[_Shot]] = {}
        for (name, number), (source, copy) in zip(
            self._progress(places, "Enrolling", len(places)), copies, strict=True
        ):
            report, path = reports[name], path_of(source.image if isinstance(source, Boxed) else source)
            label = path or f"image {number}"
            if isinstance(copy, ImageError):
                report.skipped.append(Skipped(label, str(copy)))
                continue
            photo, image = copy
            if isinstance(source, Boxed):  # a photo may give several, and `remove --shot` takes the start of an id
                label = f"{photo.id[:8]} (a box in {label})"
            if photo.id in known[name]:
                report.duplicates.append(label)
                continue
            known[name].add(photo.id)
            report.taken.append(label)
            report.shared += [Shared(label, other) for other in self.gallery.classes_with(photo.id)]
            vectors = embed_shot(image, self.bundle.preprocessing, self.backend)
            shots.setdefault(name, []).append(_Shot(photo, path, vectors))
        for name, report in reports.items():
            report.shots = len(known[name])
        return shots

    def _copy(self, source: ImageSource | Boxed) -> tuple[Photo, Image.Image]:
        copy = cut_out(source) if isinstance(source, Boxed) else shrink(source, self.crop)
        if is_blank(self.bundle.preprocessing.pixels(copy)):
            raise ImageError("is blank")
        return encode(copy), copy

    def _store(self, shots: Mapping[str, list[_Shot]]) -> None:
        rows = [(name, shot) for name, taken in shots.items() for shot in taken]
        what = repr(rows[0][0]) if len(shots) == 1 else f"{len(shots)} classes"
        with self.gallery.database.transaction(write=True):
            self.gallery.add(((name, shot.photo, shot.path) for name, shot in rows), f"enrol {what}")
            Derived(self.gallery, self.bundle).put_vectors({shot.photo.id: shot.vectors for _, shot in rows})

    def _batches(self, images: Images) -> Iterator[Batch]:
        return embed_batches(images, self.bundle.preprocessing, self.crop, self.backend)


def _named(source: ImageSource, error: ImageError) -> ImageError:
    return ImageError(f"{path_of(source) or 'The image'} {error}.")
