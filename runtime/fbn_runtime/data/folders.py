"""Finding photos and classes in folders as cameras and people leave them."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fbn_runtime.data.names import class_name, natural_order
from fbn_runtime.errors import FbnError

SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif mpo png apng webp tif tiff bmp gif ppm pgm pbm pnm jp2 avif heic heif hif".split()  # noqa: SIM905
)
# Hidden on the systems that make them, though their names have no leading dot.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_HELD_OUT = ("test", "val", "valid", "validation")


def find_images(paths: Iterable[str | os.PathLike[str]], suffixes: tuple[str, ...] = SUFFIXES) -> Iterator[Path]:
    """The images in and below each folder, in natural order. A path that is no folder is given as it is."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from _walk(path, {path.resolve()}, suffixes)
        else:
            yield path


def require_images(paths: Sequence[Path]) -> Iterator[Path]:
    """`find_images`, which must find one."""
    images = find_images(paths)
    if (first := next(images, None)) is None:
        raise FbnError(f"There are no images in {', '.join(map(str, paths))}.")
    return itertools.chain([first], images)


def _walk(folder: Path, seen: set[Path], suffixes: tuple[str, ...]) -> Iterator[Path]:
    if not os.access(folder, os.R_OK | os.X_OK):
        yield folder  # to be reported as an image that cannot be opened, while the rest go on
        return
    for path in _entries(folder):
        if path.is_dir():
            if (real := path.resolve()) not in seen:
                seen.add(real)
                yield from _walk(path, seen, suffixes)
        elif _is_image(path, suffixes):
            yield path


def _entries(folder: Path) -> Iterator[Path]:
    """What a file manager shows, less links that lead back up."""
    names = [name for name in os.listdir(folder) if name[0] != "." and name not in _SYSTEM_FOLDERS]  # noqa: PTH208
    names.sort(key=natural_order)
    for name in names:
        path = folder / name
        if not path.is_symlink() or not folder.resolve().is_relative_to(os.path.realpath(path)):
            yield path


def _is_image(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> bool:
    # A dangling link counts, so that it is reported; a pipe does not, as reading it would block.
    return path.name.lower().endswith(suffixes) and (path.is_file() or not path.exists())


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(find_images([folder]))


def has_split(root: Path, split: str) -> bool:
    return split in _splits(root)


def _splits(root: Path) -> dict[str, Path]:
    """`train/` and its siblings by lower-case name, if they hold class folders. Else it is a class: of trains."""
    folders = {path.name.lower(): path for path in _entries(root)} if root.is_dir() else {}
    if "train" not in folders or not folders["train"].is_dir():
        return {}
    nested = {name for name, path in folders.items() if path.is_dir() and any(map(_holds_images, _entries(path)))}
    is_alone = not any(_holds_images(path) for name, path in folders.items() if name != "train")
    if "train" in nested and (is_alone or nested.intersection(_HELD_OUT)):
        return {name: folders[name] for name in nested}
    return {}


def class_folders(root: str | os.PathLike[str], split: str = "train") -> dict[str, list[Path]]:
    """The images of each class, in class order. Each sub-folder of `root`, or of `root/split`, is a class."""
    root = Path(root)
    if not root.is_dir():
        raise FbnError(f"{root} is not a folder; expected one with a sub-folder of photos for each class.")
    if splits := _splits(root):
        if split not in splits:
            raise FbnError(f"{root} has train/ but no {split}/ with images. Name the folder that holds the classes.")
        root = splits[split]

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
