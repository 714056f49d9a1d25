"""The bundles, photos and galleries that the rows share."""

import itertools
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from fbn_benchmarks.drawn_fish import KINDS, draw_folders
from fbn_benchmarks.latency import photos, processes
from fbn_benchmarks.latency.peer_graphs import PlainNetwork, plain_network, quantise_as_a_peer
from fbn_benchmarks.latency.race import NotRun
from fbn_export.bundling import make_bundle
from fbn_export.int8.search import CALIBRATION_IMAGES
from fbn_export.samples import draw_sample
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.folders import class_folders
from fbn_runtime.errors import FbnError
from fbn_runtime.recognizer import Recognizer
from fbn_training.recipe import TIMM

FOLDER_IMAGES = 48


class Workbench:
    """Makes each thing in `folder` when it is first asked for. `source` is as `fbn-export` takes it."""

    def __init__(
        self, folder: Path, source: str, size: int | None, pictures: Path | None, progress: Progress = quietly
    ) -> None:
        self.folder = folder
        self._source, self._size, self._pictures, self._progress = source, size, pictures, progress
        self._refusal: str | None = None

    @cached_property
    def base(self) -> Path:
        """Drawn classes. What the classes are does not change the time that a label takes."""
        return draw_folders(self.folder / "base", list(KINDS)[:-1], 16)

    @cached_property
    def bundle(self) -> Bundle:
        """In FP32."""
        return make_bundle(self._source, "fp32", self.base, self._size, progress=self._progress).bundle

    @cached_property
    def plain(self) -> PlainNetwork:
        return plain_network(self.bundle)

    @cached_property
    def originals(self) -> list[Image.Image]:
        return photos.originals(self._pictures)

    @property
    def timm_name(self) -> str:
        if not self.bundle.source.startswith(TIMM):
            raise NotRun("Its peer needs a timm network.")
        return self.bundle.source.removeprefix(TIMM)

    def model(self, precision: str) -> Path:
        """The bundle's file, in "fp32" or "int8"."""
        path = self.folder / f"{precision}.fbn"
        if path.exists():
            return path
        if precision == "fp32":
            self.bundle.save(path)
            return path
        source = str(self.model("fp32"))
        if self._refusal is None:
            try:
                make_bundle(source, precision, self.base, progress=self._progress).bundle.save(path)
                return path
            except FbnError as error:
                self._refusal = str(error)
        raise NotRun(self._refusal)

    def jpegs(self, size: str) -> list[Path]:
        """At one of `photos.SIZES`."""
        folder = self.folder / size
        if not folder.exists():
            photos.save_jpegs(self.originals, photos.SIZES[size], folder)
        return sorted(folder.iterdir())

    @cached_property
    def many_jpegs(self) -> Path:
        """A folder of `FOLDER_IMAGES` files at 1080p."""
        folder = self.folder / "many"
        folder.mkdir()
        for index, photo in zip(range(FOLDER_IMAGES), itertools.cycle(self.jpegs("1080p"))):
            shutil.copy(photo, folder / f"{index:03}.jpg")
        return folder

    def gallery(self, precision: str) -> Path:
        """Has a class for each photo, named after its file, so that every contender's label can be checked."""
        path = self.folder / f"{precision}.db"
        if not path.exists():
            recognizer = Recognizer(self.model(precision), path, "cpu")
            for photo in self.jpegs("1080p"):
                recognizer.enroll(photo.stem, [photo])
        return path

    def recognizer(self, precision: str, backend: str) -> Recognizer:
        return Recognizer(self.model(precision), self.gallery(precision), backend)

    def fbn_edge(self, precision: str, *arguments: str | Path) -> processes.Command:
        """The command line that runs the same recognizer on the CPU."""
        places = ("--model", self.model(precision), "--gallery", self.gallery(precision))
        return processes.fbn_edge(*arguments, *places, "--backend", "cpu")

    def peer_graph(self, precision: str) -> Path:
        """The peers' ONNX file, in "fp32" or "int8"."""
        path = self.folder / f"peer_{precision}.onnx"
        if path.exists():
            return path
        if precision == "fp32":
            onnx.save(self.plain.model, path)
        else:
            sample = draw_sample(class_folders(self.base), self.bundle.preprocessing, CALIBRATION_IMAGES)
            quantise_as_a_peer(self.peer_graph("fp32"), path, self.plain.normalise(sample.pixels))
        return path

    @property
    def probe(self) -> np.ndarray:
        """A frame that needs no resizing, on which all embeddings of one network must agree."""
        return self.bundle.probe_pixels[0]
