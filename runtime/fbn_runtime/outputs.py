"""Files that a user names for fbn to write. Each replaces an earlier file of its own kind, and nothing else."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fbn_plugins.files import atomic_write
from fbn_runtime.errors import FbnError

HEAD_BYTES = 1024


class Kind(NamedTuple):
    """`start` is a pattern for a file's first bytes: its name may be anything, and a copy may be cut short."""

    noun: str
    start: bytes


BUNDLE = Kind("bundle", rb'PK.{28}manifest\.json\{\s*"format"')  # a zip's first header, then its first member
PACK = Kind("pack", rb"PK.{28}pack\.json")
GALLERY = Kind("gallery", rb"SQLite format 3\0.{52}FBNg")
CHECKPOINT = Kind("checkpoint", rb'.{8}\{"__metadata__":\{"fbn":"\{\\"kind\\": \\"checkpoint')
ENGINE = Kind("TensorRT engine", rb"[fpv]trt")  # TensorRT now, formerly, and for RTX
PLOT = Kind("plot", rb"(\x89PNG|<\?xml|%!PS).*Matplotlib|%PDF-1\.4\n%\xac\xdc \xab\xba")  # matplotlib's, not a photo
RESULTS = Kind("benchmark's results", rb'\{\n "|\[\n \{|\[\]\n|\[\s*\{\s*"dataset"')  # as fbn-bench lays out JSON
BOARD_REPORT = Kind("board report", rb"# fbn board report")


def check_output(path: Path, kind: Kind) -> None:
    """Raise unless `path` is absent, of that `kind`, or empty, as `mktemp` leaves it. Call it before long work too."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        if not head or re.match(kind.start, head, re.DOTALL):
            return
    raise FbnError(f"{path} exists and is no {kind.noun}, so it was left as it is. Move it, or choose another name.")


@contextmanager
def write_output(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """`atomic_write`, after `check_output`."""
    check_output(path, kind)
    with atomic_write(path) as file:
        yield file
