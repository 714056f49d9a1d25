"""Finding photos and classes in folders as cameras and people leave them."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fbn_runtime.errors import FbnError
from fbn_runtime.names import class_name, natural_order

SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif mpo png apng webp tif tiff bmp gif ppm pgm pbm pnm jp2 avif heic heif hif".split()  # noqa: SIM905
)
# Hidden on the systems that make them, though their names have no leading dot.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_HELD_OUT = ("test", "val", "valid", "validation")


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """The images in and below each folder, in natural order. A path that is no folder is given as it is."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from _walk(path, {path.resolve()})
        else:
            yield path


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    for path in _entries(folder):
        if path.is_dir():
            if (real := path.resolve()) not in seen:
                seen.add(real)
                yield from _walk(path, seen)
        elif _is_image(path):
            yield path


def _entries(folder: Path) -> Iterator[Path]:
    """What a file manager shows, less links that lead back up."""
    names = [name for name in os.listdir(folder) if name[0] != "." and name not in _SYSTEM_FOLDERS]  # noqa: PTH208
    names.sort(key=natural_order)
    for name in names:
        path = folder / name
        if not path.is_symlink() or not folder.resolve().is_relative_to(os.path.realpath(path)):
            yield path


def _is_image(path: Path) -> bool:
    # A dangling link counts, so that it is reported; a pipe does not, as reading it would block.
    return path.name.lower().endswith(SUFFIXES) and (path.is_file() or not path.exists())


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(find_images([folder]))


def has_split(root: Path, split: str) -> bool:
    """Whether `root` keeps its class folders under `train/` and the like, and has the one named `split`.

    A folder `train/` with photos directly in it is a class: of trains.
    """
    train = root / "train"
    if not _holds_images(train) or any(map(_is_image, _entries(train))):
        return False
    others = [path.name for path in _entries(root) if path != train and _holds_images(path)]
    return (not others or any(name in _HELD_OUT for name in others)) and split in ("train", *others)


def class_folders(root: str | os.PathLike[str], split: str = "train") -> dict[str, list[Path]]:
    """The images of each class, in class order. Each sub-folder of `root`, or of `root/split`, is a class."""
    root = Path(root)
    if not root.is_dir():
        raise FbnError(f"{root} is not a folder; expected one with a sub-folder of photos for each class.")
    if has_split(root, "train"):
        if not has_split(root, split):
            raise FbnError(f"{root} has train/ but no {split}/ with images. Name the folder that holds the classes.")
        root = root / split

    classes: dict[str, list[Path]] = {}
    left_out = []
    for path in _entries(root):
        if path.is_dir() and (images := list(find_images([path]))):
            classes.setdefault(class_name(path.name), []).extend(images)
        elif path.is_dir():
            left_out.append(f"{path}: it holds no images")
        elif _is_image(path):
            left_out.append(f"{path}: it is in no class folder")
    if not classes:
        raise FbnError(f"{root} has no sub-folder with images; expected one for each class, named after it.")
    for notice in left_out:
        logging.getLogger("fbn").warning("Skipped %s.", notice)
    return {name: classes[name] for name in sorted(classes, key=natural_order)}
