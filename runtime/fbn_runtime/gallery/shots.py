"""Shots on their way into a gallery: read, embedded and stored."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from PIL import Image

from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress
from fbn_runtime.data.boxes import Box
from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.images import ImageSource, path_of
from fbn_runtime.errors import ImageError
from fbn_runtime.finders import Finder
from fbn_runtime.gallery.classes import Gallery
from fbn_runtime.gallery.derived import Derived
from fbn_runtime.gallery.enrolment import Enrolment, Shared, Skipped
from fbn_runtime.gallery.history import Change
from fbn_runtime.gallery.photos import SHORT_SIDE, Photo, box_of, cut_out, encode, shrink
from fbn_runtime.gallery.spool import Shot, Spool
from fbn_runtime.preprocessing import is_blank, read_ahead


class Intake:
    """Every model embeds the copy that the gallery keeps, so enrolling, importing and changing models all agree."""

    def __init__(self, gallery: Gallery, bundle: Bundle, finder: Finder, progress: Progress) -> None:
        self._gallery, self._bundle, self._finder, self._progress = gallery, bundle, finder, progress
        # Held while an image is decoded to at least so many pixels a side. A server bounds its memory with it.
        self.admit: Callable[[ImageSource, int | None], AbstractContextManager[None]] = lambda *_: nullcontext()

    def embed(self, copy: Image.Image) -> np.ndarray:
        """(views, D)."""
        return self._finder.embed_shot(copy, box_of(copy), self._bundle.preprocessing.pixels(copy))

    def take(
        self, sources: Mapping[str, Sequence[ImageSource | Boxed]], crop: Box | None, spool: Spool
    ) -> list[Enrolment]:
        """Put the shots that are usable and new into `spool`, and report on each class."""
        known = {name: {shot.id for shot in self._gallery.shots(name)} for name in sources}
        reports = {name: Enrolment(name) for name in sources}
        places = [(name, number) for name, images in sources.items() for number in range(1, len(images) + 1)]
        copies = read_ahead(partial(self._read, crop), itertools.chain(*sources.values()))
        for (name, number), (source, read) in zip(
            self._progress(places, "Enrolling", len(places)), copies, strict=True
        ):
            report, path = reports[name], path_of(source.image if isinstance(source, Boxed) else source)
            label = path or f"image {number}"
            if isinstance(read, ImageError):
                report.skipped.append(Skipped(label, str(read)))
                continue
            photo, copy, pixels = read
            if isinstance(source, Boxed):  # a photo may give several, and `remove --shot` takes the start of an id
                label = f"{photo.id[:8]} (a box in {label})"
            if photo.id in known[name]:
                report.duplicates.append(label)
                continue
            known[name].add(photo.id)
            report.taken.append(label)
            report.ids.append(photo.id)
            report.shared += [Shared(label, other) for other in self._gallery.classes_with(photo.id)]
            spool.put(Shot(name, photo, path, self._finder.embed_shot(copy, box_of(copy), pixels)))
        for name, report in reports.items():
            report.shots = len(known[name])
        return list(reports.values())

    def store(self, shots: Iterable[Shot], summary: str) -> Change | None:
        """As one change."""
        derived = Derived(self._gallery, self._bundle)

        def rows() -> Iterable[tuple[str, Photo, str | None]]:  # one at a time, as they may outgrow the memory
            for shot in shots:
                yield shot.name, shot.photo, shot.path
                derived.put_vectors({shot.photo.id: shot.vectors})  # now that its photo is in, by the same transaction

        return self._gallery.add(rows(), summary)

    def _read(self, crop: Box | None, source: ImageSource | Boxed) -> tuple[Photo, Image.Image, np.ndarray]:
        with self.admit(source.image, None) if isinstance(source, Boxed) else self.admit(source, SHORT_SIDE):
            copy = cut_out(source) if isinstance(source, Boxed) else shrink(source, crop)
        if is_blank(pixels := self._bundle.preprocessing.pixels(copy)):
            raise ImageError("is blank")
        return encode(copy), copy, pixels
