"""Finding photos and classes in folders as cameras and people leave them."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fbn_runtime.data.exports import is_split
from fbn_runtime.data.names import class_name, natural_order
from fbn_runtime.errors import FbnError

SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif mpo png apng webp tif tiff bmp gif ppm pgm pbm pnm jp2 avif heic heif hif".split()  # noqa: SIM905
)
VIDEO_SUFFIXES = (".3gp", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")
# Hidden on the systems that make them, though their names have no leading dot.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_HELD_OUT = ("test", "val", "valid", "validation")
_EXPORTED = re.compile(r"(jpeg|png)?_?(images?|imgs?)_?\d*|obj_.+_data", re.IGNORECASE)  # where tools put photos
_TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".xlsx", ".mat", ".parquet")

log = logging.getLogger("fbn")


def find_images(paths: Iterable[str | os.PathLike[str]], suffixes: tuple[str, ...] = SUFFIXES) -> Iterator[Path]:
    """The images in and below each folder, in natural order. A path that is no folder is given as it is."""
    for path in map(Path, paths):
        if path.is_dir():
            yield from _walk(path, {path.resolve()}, suffixes)
        else:
            yield path


def find_photos(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """`find_images`, with a notice at the end of the clips that were among them."""
    clips: list[Path] = []
    yield from _photos(paths, clips)
    _note_clips(clips)


def _photos(paths: Iterable[str | os.PathLike[str]], clips: list[Path]) -> Iterator[Path]:
    for path in map(Path, paths):
        for file in find_images([path], SUFFIXES + VIDEO_SUFFIXES):
            if file != path and file.suffix.lower() in VIDEO_SUFFIXES:
                clips.append(file)
            else:
                yield file


def _note_clips(clips: Sequence[Path]) -> None:
    if clips:
        which = f"the video {clips[0]}" if len(clips) == 1 else f"{len(clips)} videos, such as {clips[0]}"
        log.warning("Skipped %s: only photos are read here. `fbn-edge watch FILE` reads a video.", which)


def require_images(paths: Sequence[Path]) -> Iterator[Path]:
    """`find_photos`, which must find one."""
    images = find_photos(paths)
    if (first := next(images, None)) is None:
        raise FbnError(f"There are no images in {', '.join(map(str, paths))}.")
    return itertools.chain([first], images)


def files_in(folder: Path, endings: tuple[str, ...], depth: int = 0, *, exact: bool = False) -> Iterator[Path]:
    """Those whose names end so in any case, down to `depth` sub-folders. With `exact`, only a suffix is an ending."""
    for entry in _scan(folder, lambda entry: entry.name.lower().endswith(endings) and entry.is_file()):
        if not exact or entry.name.lower() in endings or entry.suffix.lower() in endings:
            yield entry
    for below in subfolders(folder) if depth else ():
        yield from files_in(below, endings, depth - 1, exact=exact)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _scan(folder, os.DirEntry.is_dir) if not _leads_up(path)]


def _scan(folder: Path, is_wanted: Callable[[os.DirEntry[str]], bool]) -> list[Path]:
    """Far quicker than `_entries` where few are wanted among many photos."""
    names = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                names += [entry.name] * (_is_shown(entry.name) and is_wanted(entry))
    return [folder / name for name in sorted(names, key=natural_order)]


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
    names = sorted(filter(_is_shown, os.listdir(folder)), key=natural_order)  # noqa: PTH208
    return (path for name in names if not _leads_up(path := folder / name))


def _is_shown(name: str) -> bool:
    return name[0] != "." and name not in _SYSTEM_FOLDERS


def _leads_up(path: Path) -> bool:
    return path.is_symlink() and path.parent.resolve().is_relative_to(os.path.realpath(path))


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
    clips: list[Path] = []
    for path in _entries(root):
        if path.is_dir() and (images := list(_photos([path], clips))):
            classes.setdefault(class_name(path.name), []).extend(images)
        elif path.is_dir():
            left_out.append(f"{path}: it holds no images")
        elif _is_image(path):
            left_out.append(f"{path}: it is in no class folder")
        elif _is_image(path, VIDEO_SUFFIXES):
            clips.append(path)
    _note_clips(clips)
    _refuse_export(root, classes)
    if not classes:
        raise FbnError(f"{root} has no sub-folder with images; expected one for each class, named after it.")
    for notice in left_out:
        log.warning("Skipped %s.", notice)
    return {name: classes[name] for name in sorted(classes, key=natural_order)}


def _refuse_export(root: Path, classes: dict[str, list[Path]]) -> None:
    """Folders with names like images/, or only train/ and test/, are no classes if a file may hold their labels."""
    if names := list(classes) if all(map(is_split, classes)) else list(filter(_EXPORTED.fullmatch, classes)):
        captions = {image.with_suffix(".txt") for images in classes.values() for image in images}
        for file in files_in(root, _TABLES, depth=2):
            if file not in captions and not file.name.lower().startswith(("readme", "licen")):
                raise FbnError(
                    f"{root} seems to be a label export, and fbn does not read {file}. Export it as COCO, YOLO or "
                    f"Pascal VOC. If {names[0]} is a class, move that file out."
                )
