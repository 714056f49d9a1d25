"""The bundles, photos and galleries that the rows share."""

import itertools
import shutil
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from fbn_benchmarks.drawn_fish import KINDS, draw_folders
from fbn_benchmarks.latency import photos, processes
from fbn_benchmarks.latency.peer_graphs import PlainNetwork, plain_network
from fbn_benchmarks.latency.peers import opencv
from fbn_export.bundling import make_bundle
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Progress, quietly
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
        self.servers = ExitStack()  # whoever made the workbench closes it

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
    def timm_name(self) -> str | None:
        return self.bundle.source.removeprefix(TIMM) if self.bundle.source.startswith(TIMM) else None

    @cached_property
    def model(self) -> Path:
        self.bundle.save(path := self.folder / "model.fbn")
        return path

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

    @cached_property
    def gallery(self) -> Path:
        """Has a class for each photo, named after its file, so that every contender's label can be checked."""
        with Recognizer(self.model, path := self.folder / "gallery.db", "cpu") as recognizer:
            recognizer.enroll_classes({photo.stem: [photo] for photo in self.jpegs("1080p")})
        return path

    def recognizer(self, backend: str) -> Recognizer:
        return Recognizer(self.model, self.gallery, backend)

    def fbn_edge(self, *arguments: str | Path) -> processes.Command:
        """The command line that runs the same recognizer on the CPU."""
        return processes.fbn_edge(*arguments, "--model", self.model, "--gallery", self.gallery, "--backend", "cpu")

    @cached_property
    def peer_graph(self) -> Path:
        onnx.save(self.plain.model, path := self.folder / "peer.onnx")
        return path

    def peer_pipeline(self, network: opencv.Network) -> opencv.Pipeline:
        """With the classes of `gallery`."""
        pipeline = opencv.Pipeline(network, self.bundle.preprocessing.size, self.plain.mean, self.plain.gain)
        pipeline.enroll(self.jpegs("1080p"))
        return pipeline

    def peer_script(self, *photos: Path) -> processes.Command:
        """The command line that runs that pipeline on ONNX Runtime."""
        self.peer_pipeline(opencv.onnx_network(self.peer_graph)).save(saved := self.folder / "peer.npz")
        return processes.python(opencv.__file__, self.peer_graph, saved, *photos)

    @property
    def probe(self) -> np.ndarray:
        """A frame that needs no resizing, on which all embeddings of one network must agree."""
        return self.bundle.probe_pixels[0]
