"""The runtime's front door: enrol classes, and name what a photo shows."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fbn_runtime.backends import Backend, open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.images import ImageSource, path_of
from fbn_runtime.data.inputs import Images, Query, each_image, each_query
from fbn_runtime.data.names import NOT_THIS, class_name, quoted
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.finders import open_finder
from fbn_runtime.finders.given import BoxedViews, GivenBoxes
from fbn_runtime.gallery import Gallery, Revision
from fbn_runtime.gallery.enrolment import Enrolment, review, why_nothing
from fbn_runtime.gallery.head_cache import LiveHead
from fbn_runtime.gallery.shots import Intake
from fbn_runtime.gallery.spool import Spool, spool_for
from fbn_runtime.head.calibration import Calibration
from fbn_runtime.head.detections import Detection, Prediction
from fbn_runtime.head.open_set import Expectation, default_keep
from fbn_runtime.head.regions import Regions
from fbn_runtime.preprocessing import View, read_ahead

Decoded: TypeAlias = View | BoxedViews


class Recognizer:
    """A bundle and a gallery. Threads may share one, and it sees other processes' changes on its next call.

    An image is a path, bytes, a Pillow image or an RGB `uint8` array; a folder stands for its images.
    `keep` is the share of known objects that should get a label, or for a detector 1 − the least confidence
    of a box. `crop` is the region to use of each image that has no box.

    Every answer comes through three steps: `read`, `find` and `detect`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Bundle = "model.fbn",
        gallery: str | os.PathLike[str] = "gallery.db",
        backend: str | Backend = "auto",
        *,
        keep: float | None = None,
        crop: tuple[float, float, float, float] | None = None,
        progress: Progress = quietly,
    ) -> None:
        if keep is not None and not 0 < keep <= 1:
            raise FbnError(f"keep is {keep}; expected a share above 0 and at most 1.")
        self.bundle = model if isinstance(model, Bundle) else Bundle.load(model)
        self.gallery = Gallery(gallery, self.bundle.base_classes)
        self.gallery.revision()  # a damaged one is reported before the backend takes its time
        self.backend = open_backend(backend, self.bundle) if isinstance(backend, str) else backend
        self.finder = open_finder(self.bundle.preprocessing, self.backend)
        self.keep = keep or default_keep(
            finds_boxes=self.finder.proposes, has_reference=bool(self.bundle.reference), has_base=bool(self.bundle.base)
        )
        self.crop = crop and Box(*crop)
        self.intake = Intake(self.gallery, self.bundle, self.finder, progress)
        self._given = GivenBoxes(self.finder)
        self._head = LiveHead(self.bundle, self.gallery, self.intake, progress)
        self._lock = threading.Lock()

    def __enter__(self) -> "Recognizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.gallery.close()

    def read(self, query: Query) -> Decoded:
        """Decode, crop and resize. It needs no network, so threads can run it ahead."""
        return self._given.read(query) if query.objects else self.finder.read(query.image, self.crop)

    def find(self, images: Iterable[Decoded]) -> list[Regions]:
        """Run the network. The regions do not depend on the gallery, so they can be kept and judged again."""
        found = []
        for kind, run in itertools.groupby(images, type):
            finder: Any = self._given if kind is BoxedViews else self.finder
            found += finder.find(list(run))
        return found

    def detect(self, images: Sequence[Regions], keep: float | None = None) -> list[Prediction]:
        """Run the head, by the gallery as it is now."""
        with self._lock:
            detections = self._head.current().detect(images, keep or self.keep)
        return [Prediction.of(None, each, regions.area) for each, regions in zip(detections, images, strict=True)]

    def margin(self, regions: Regions) -> float:
        """How far they are from getting other labels, in logits."""
        with self._lock:
            return self._head.current().margin(regions, self.keep)

    def predict(self, images: Images) -> list[Prediction]:
        """One for each image, and for each `Boxed`."""
        return list(self.predict_each(images))

    def predict_each(self, images: Images) -> Iterator[Prediction]:
        """`predict`, a few images at a time, so that memory stays flat however many there are."""
        for query, prediction in self.answer(each_query(images)):
            if len(query.objects) < 2:
                yield prediction
            elif prediction.error:  # one bad box must not cost the others their answers
                yield from (self.predict(each)[0] for each in query.objects)
            else:
                yield from (Prediction.of(prediction.path, [each], prediction.area) for each in prediction.detections)

    def answer(self, queries: Iterable[Query]) -> Iterator[tuple[Query, Prediction]]:
        """Each query with one prediction, which holds all its objects."""
        for batch, regions in self._batches(queries):
            predictions = iter(self.detect(regions))
            for query, decoded in batch:
                path = path_of(query.image)
                if not isinstance(decoded, ImageError):
                    yield query, replace(next(predictions), path=path) if path else next(predictions)
                elif path or isinstance(query.image, bytes):
                    yield query, Prediction(path, error=str(decoded))
                else:
                    raise _named(query.image, decoded)  # the program's mistake, which must not pass for "unknown"

    def embed(self, images: Images) -> np.ndarray:
        """The network's unit-length vectors (N, D), before whitening."""
        vectors = [np.empty((0, self.bundle.width), np.float32)]
        for batch, found in self._batches(each_query(images)):
            for query, decoded in batch:
                if isinstance(decoded, ImageError):
                    raise _named(query.image, decoded)
            vectors += [regions.vectors if regions.certain else regions.main_vector()[None] for regions in found]
        return np.concatenate(vectors)

    def classify(self, embeddings: np.ndarray) -> list[Detection]:
        """The head alone, on what `embed` gave."""
        expected = f"expected finite numbers of shape (N, {self.bundle.width}), as this model's `embed` gives"
        try:
            vectors = np.asarray(embeddings, np.float32)
        except (TypeError, ValueError) as error:
            raise FbnError(f"The embeddings are no array of numbers; {expected}.") from error
        if vectors.shape[1:] != (self.bundle.width,):
            raise FbnError(f"The embeddings have the shape {vectors.shape}; {expected}.")
        if not np.isfinite(vectors).all():
            raise FbnError(f"The embeddings hold NaN or infinity; {expected}.")
        with self._lock:
            return self._head.current().decide(vectors, self.keep)

    def calibration(self) -> Calibration:
        """The head's, once that has caught up with the gallery."""
        with self._lock:
            return self._head.current().calibration

    def expectation(self) -> Expectation:
        """Roughly what shares of known and of unrelated photos get a label, where one object fills each."""
        with self._lock:
            return self._head.current().expectation(self.keep)

    def revision(self) -> Revision:
        """Of the gallery, when the head last caught up with it."""
        return self._head.revision

    def enroll(self, name: str, images: Images, *, dry_run: bool = False) -> Enrolment:
        """Add shots to a class, making it if it is new. Shots of `NOT_THIS` show what must get no label.

        With no usable image, raises and changes nothing.
        """
        return self.enroll_classes({name: images}, dry_run=dry_run)[0]

    def enroll_classes(self, classes: Mapping[str, Images], *, dry_run: bool = False) -> list[Enrolment]:
        """`enroll` for several classes, as one change."""
        sources: dict[str, list[ImageSource | Boxed]] = {}
        for name, images in classes.items():
            sources.setdefault(name if name == NOT_THIS else class_name(name), []).extend(each_image(images))
        with spool_for(self.gallery.path, dry_run=dry_run) as spool:
            reports = self.intake.take(sources, self.crop, spool)
            if not any(report.taken or report.duplicates for report in reports):
                raise FbnError(f"There is no usable image ({why_nothing(reports)}). Nothing was changed.")
            self._review([report for report in reports if report.name != NOT_THIS], spool)  # strangers need not agree
            grown = [report for report in reports if report.taken]
            if dry_run or not grown:
                return reports
            what = quoted(grown[0].name) if len(grown) == 1 else f"{len(grown)} classes"
            change = self.intake.store(spool.shots(), f"enrol {what}")
        for report in grown:
            report.change = change
        self.calibration()  # saves the looks, so that the next start is quick
        return reports

    def _review(self, reports: list[Enrolment], spool: Spool) -> None:
        vectors = {report.name: spool.vectors(report.name) for report in reports if report.taken}
        with self._lock:
            review(reports, vectors, self._head.current(save=False), finds_boxes=self.finder.proposes)

    def _batches(
        self, queries: Iterable[Query]
    ) -> Iterator[tuple[list[tuple[Query, Decoded | ImageError]], list[Regions]]]:
        """A few queries as they were read, and the regions of those that could be. Threads read on meanwhile."""
        read = read_ahead(self.read, queries)
        while batch := list(itertools.islice(read, self.backend.batch)):
            yield batch, self.find([decoded for _, decoded in batch if not isinstance(decoded, ImageError)])


def _named(source: ImageSource, error: ImageError) -> ImageError:
    return ImageError(f"{path_of(source) or 'The image'} {error}.")
