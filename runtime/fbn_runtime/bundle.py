"""The bundle: an immutable zip with the graph, its preprocessing, probes and base-class statistics."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import IO

import numpy as np

from fbn_runtime.errors import FbnError, check_version
from fbn_runtime.head.base import BaseStatistics
from fbn_runtime.head.reference import Reference, packaged_reference
from fbn_runtime.outputs import BUNDLE, write_output
from fbn_runtime.preprocessing import Preprocessing

FORMAT = 1
MAX_UNPACKED_BYTES = 2 * 2**30  # also the most that one ONNX file can hold
# The largest distance allowed between a unit-length embedding and the expected one.
TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "int8": 0.3}


def largest_distance(found: np.ndarray, expected: np.ndarray) -> float:
    """What `TOLERANCE` bounds, between two (N, D)."""
    return float(np.linalg.norm(found - expected, axis=1).max())


@dataclass(frozen=True, eq=False)
class Bundle:
    """`graph` is an ONNX model from `images`, `uint8` (N, size, size, 3), to `embeddings`, `float32` (N, D).

    It must map `probe_pixels` to `probe_embeddings`. `source` says where it came from. A detector's `graph` gives
    features and proposals, its `region_graph` embeds boxes, and its probes are embeddings of the main object.
    `strangers` is a reference that was fitted at export.
    """

    graph: bytes = field(repr=False)
    preprocessing: Preprocessing
    precision: str
    source: str
    probe_pixels: np.ndarray = field(repr=False)
    probe_embeddings: np.ndarray = field(repr=False)
    base: BaseStatistics | None = field(default=None, repr=False)
    region_graph: bytes = field(default=b"", repr=False)
    strangers: Reference | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        count, size = len(self.probe_embeddings), self.preprocessing.size
        if self.precision not in TOLERANCE:
            raise ValueError(f"the precision {self.precision!r} is unknown")
        if not count or self.probe_embeddings.ndim != 2 or self.probe_pixels.shape != (count, size, size, 3):
            raise ValueError("the probes do not fit the preprocessing")
        if self.base and self.base.width != self.width:
            raise ValueError("the base statistics do not fit the embeddings")
        if self.strangers and len(self.strangers.centre) != self.width:
            raise ValueError("the reference does not fit the embeddings")

    @property
    def width(self) -> int:
        """D, the length of an embedding."""
        return self.probe_embeddings.shape[1]

    @property
    def base_classes(self) -> tuple[str, ...]:
        return self.base.names if self.base else ()

    @cached_property
    def reference(self) -> Reference | None:
        """The bundle's own, or else a ready model's."""
        return self.strangers or packaged_reference(self.source, self.preprocessing.size, self.width)

    @cached_property
    def model_id(self) -> str:
        """A hash of all that decides an embedding: the graphs and the preprocessing."""
        digest = hashlib.sha256(self.graph)
        digest.update(self.region_graph)
        digest.update(" ".join(map(str, astuple(self.preprocessing))).encode())
        return digest.hexdigest()[:32]

    def check(self, embed: Callable[[np.ndarray], np.ndarray], precision: str) -> float:
        """Run the probes through `embed`, and return the largest distance if `precision` allows it."""
        error = largest_distance(embed(self.probe_pixels), self.probe_embeddings)
        if not error <= TOLERANCE[precision]:
            raise FbnError(
                f"The model's probes came out wrong by {error:.2g}; "
                f"{precision.upper()} allows {TOLERANCE[precision]:g}."
            )
        return error

    def save(self, path: str | os.PathLike[str]) -> None:
        manifest = {
            "format": FORMAT,
            "source": self.source,
            "precision": self.precision,
            "preprocessing": asdict(self.preprocessing),
            "base_classes": self.base_classes,
        }
        arrays = {"probes/pixels": self.probe_pixels, "probes/embeddings": self.probe_embeddings}
        for folder, part in {"base": self.base, "strangers": self.strangers}.items():
            arrays |= {f"{folder}/{name}": array for name, array in part.arrays().items()} if part else {}
        members = {"manifest.json": json.dumps(manifest, indent=2).encode(), "model.onnx": self.graph}
        if self.region_graph:
            members["regions.onnx"] = self.region_graph
        for name, array in arrays.items():
            np.save(buffer := io.BytesIO(), array, allow_pickle=False)
            members[f"{name}.npy"] = buffer.getvalue()
        if sum(map(len, members.values())) > MAX_UNPACKED_BYTES:
            raise FbnError(f"The model is larger than a bundle's limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
        # Stored, since weights barely compress and inflating them would slow every start.
        with write_output(Path(path), BUNDLE) as file, zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)  # a fixed date: equal bundles are equal files

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Bundle":
        path = Path(path)
        if not path.is_file():
            raise FbnError(f"There is no bundle at {path}. Make one with fbn-export, or give its path.")
        with path.open("rb") as file:
            try:
                return cls._read(path, file)
            except FbnError:
                raise
            except Exception as error:  # zipfile, zlib, json and NumPy each have their own
                raise FbnError(
                    f"{path} is damaged, or is no bundle ({error}). Copy it again, or make one with fbn-export."
                ) from error

    @classmethod
    def _read(cls, path: Path, file: IO[bytes]) -> "Bundle":
        with zipfile.ZipFile(file) as archive:
            _check_members(path, archive.infolist())
            manifest = json.loads(archive.read("manifest.json"))
            check_version(path, "bundle", manifest["format"], FORMAT)
            arrays = {
                name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
                for name in archive.namelist()
                if name.endswith(".npy")
            }
            base, strangers = (
                {name.removeprefix(folder): array for name, array in arrays.items() if name.startswith(folder)}
                for folder in ("base/", "strangers/")
            )
            names = manifest["base_classes"]
            return cls(
                graph=archive.read("model.onnx"),
                preprocessing=Preprocessing(**manifest["preprocessing"]),
                precision=manifest["precision"],
                source=manifest["source"],
                probe_pixels=arrays["probes/pixels"],
                probe_embeddings=arrays["probes/embeddings"],
                base=BaseStatistics.from_arrays(names, base) if names or base else None,
                region_graph=archive.read("regions.onnx") if "regions.onnx" in archive.namelist() else b"",
                strangers=Reference.from_arrays(strangers) if strangers else None,
            )


def _check_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    """Refuse, from the index alone, what would be unsafe to unpack."""
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise FbnError(f"{path} unpacks past a bundle's limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
    for member in members:
        name = PureWindowsPath(member.filename)  # knows both kinds of slash, and drives
        if name.anchor or ".." in name.parts:
            raise FbnError(f"{path} holds {member.filename!r}, which would unpack outside its folder.")
