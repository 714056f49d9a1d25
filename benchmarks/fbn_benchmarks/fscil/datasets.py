"""Published data sets, read from their own layouts and split into sessions as the literature splits them."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from fbn_benchmarks.fscil.pickles import read_cifar_pickles
from fbn_benchmarks.fscil.protocol import listed_lines, session_lists
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.images import read_image
from fbn_runtime.errors import FbnError

CIFAR_RECORD = np.dtype([("coarse", "u1"), ("fine", "u1"), ("planes", "u1", (3, 32, 32))])


class Photo(NamedTuple):
    """`stem` is its name in its class's folder, and in an index list. `source` is a file or `uint8` (H, W, 3)."""

    label: str
    stem: str
    source: Path | np.ndarray


@dataclass(frozen=True)
class Split:
    """So many `base` classes, then `sessions` that each bring so many `ways` of new ones, with their `shots`."""

    base: int
    sessions: int
    ways: int
    shots: int

    @property
    def classes(self) -> int:
        return self.base + self.sessions * self.ways


@dataclass(frozen=True)
class Dataset:
    """`classes` are in order of arrival. A photo is stored as it is, unless there is a way to `develop` it."""

    classes: list[str]
    train: list[Photo]
    test: list[Photo]
    split: Split
    develop: Callable[[Path], Image.Image] | None = None

    def sessions(self, lists: Path | None) -> list[list[Photo]]:
        """All photos of the base classes, then each session's shots: the listed ones, or else the first of a class."""
        split = self.split
        if len(self.classes) != split.classes:
            raise FbnError(f"Found {len(self.classes)} classes; expected {split.classes}.")
        train, test = _by_class(self.train), _by_class(self.test)
        for name in self.classes:
            if name not in train or name not in test:
                raise FbnError(f"The class {name!r} needs photos both to train and to test on.")
        sessions = [[photo for name in self.classes[: split.base] for photo in train[name]]]
        arrivals = [self.classes[start : start + split.ways] for start in range(split.base, split.classes, split.ways)]
        if lists is None:
            return sessions + [[photo for name in names for photo in train[name][: split.shots]] for names in arrivals]
        paths = [path for path in session_lists(lists) if path.name.startswith("session")]
        if len(paths) != 1 + split.sessions:
            raise FbnError(
                f"{lists} has {len(paths)} lists; expected session_1.txt to session_{1 + split.sessions}.txt."
            )
        for path, names in zip(paths[1:], arrivals, strict=True):
            photos = {photo.stem: photo for name in names for photo in train[name]}
            stems = [PureWindowsPath(line).stem for line in listed_lines(path)]
            if strangers := [stem for stem in stems if stem not in photos]:
                raise FbnError(f"{path} lists {strangers[0]!r}, which is no training photo of that session's classes.")
            sessions.append([photos[stem] for stem in stems])
            if missing := set(names) - {photo.label for photo in sessions[-1]}:
                raise FbnError(f"{path} lists no shot of the class {min(missing)!r}.")
        return sessions


def cifar100(root: Path) -> Dataset:
    """The binary version, or the Python one. A photo's name is its row, as the index lists give it."""
    if (root / "train.bin").exists():
        classes = listed_lines(root / "fine_label_names.txt")
        parts = [_cifar_records(root / f"{part}.bin") for part in ("train", "test")]
    elif (root / "meta").exists():
        classes, parts = read_cifar_pickles(root)
    else:
        raise FbnError(f"{root} has neither train.bin nor meta; expected cifar-100-binary or cifar-100-python.")
    if any(not 0 <= label < len(classes) for labels, _ in parts for label in labels):
        raise FbnError(f"{root} has a label that names no class. Download it again.")
    train, test = (
        [Photo(classes[label], str(row), planes[row].transpose(1, 2, 0)) for row, label in enumerate(labels)]
        for labels, planes in parts
    )
    return Dataset(classes, train, test, Split(60, 8, 5, 5))


def _cifar_records(path: Path) -> tuple[list[int], np.ndarray]:
    if path.stat().st_size % CIFAR_RECORD.itemsize:
        raise FbnError(f"{path} is cut short, or is not CIFAR-100. Download it again.")
    records = np.fromfile(path, CIFAR_RECORD)
    return records["fine"].tolist(), records["planes"]


def mini_imagenet(root: Path) -> Dataset:
    """`images/`, with the incremental split in `split/`, or with the three few-shot tables of Ravi and Larochelle.

    Those part the classes and not the photos, so each class's last sixth is then set aside to test on.
    """

    def table(path: Path) -> list[Photo]:
        rows = list(csv.reader(listed_lines(path)))[1:]
        if any(len(row) != 2 for row in rows):
            raise FbnError(f"{path} is not a table of filename,label.")
        return [Photo(label, Path(name).stem, root / "images" / name) for name, label in rows]

    if (root / "split").is_dir():
        train, test = table(root / "split/train.csv"), table(root / "split/test.csv")
    else:
        train, test = _tails([photo for part in ("train", "val", "test") for photo in table(root / f"{part}.csv")])
    return Dataset(sorted(_by_class(train)), train, test, Split(60, 8, 5, 5))


def cub200(root: Path) -> Dataset:
    """`CUB_200_2011`, with its own split of the photos."""

    def table(name: str) -> dict[str, str]:
        return {key: value for key, _, value in (line.partition(" ") for line in listed_lines(root / name))}

    for_training = table("train_test_split.txt")
    parts: dict[bool, list[Photo]] = {True: [], False: []}
    for key, name in table("images.txt").items():
        if key not in for_training:
            raise FbnError(f"{root / 'train_test_split.txt'} says nothing of {name}. Download it again.")
        path = root / "images" / name
        parts[for_training[key] == "1"].append(Photo(path.parent.name, path.stem, path))
    return Dataset(list(table("classes.txt").values()), parts[True], parts[False], Split(100, 10, 10, 5))


def fishshot1k(root: Path) -> Dataset:
    """Any class folders. The 1,000 largest arrive by size. A new class's first photo is its shot; the rest test it.

    The paper does not say how it tests the base classes. Here it is on the last sixth of each.
    """
    split, folders = Split(600, 8, 50, 1), class_folders(root)
    classes = sorted((name for name in folders if len(folders[name]) > 1), key=lambda name: -len(folders[name]))
    if len(classes) < split.classes:
        raise FbnError(f"{root} has {len(classes)} classes with two photos or more; expected {split.classes}.")
    classes = classes[: split.classes]
    photos = [[Photo(name, str(number), path) for number, path in enumerate(folders[name])] for name in classes]
    train, test = _tails([photo for group in photos[: split.base] for photo in group])
    for shot, *rest in photos[split.base :]:
        train.append(shot)
        test += rest
    return Dataset(classes, train, test, split, _middle_84_of_92)


def _middle_84_of_92(path: Path) -> Image.Image:
    return read_image(path, 92).resize((92, 92), Image.Resampling.BICUBIC).crop((4, 4, 88, 88))


def _tails(photos: Sequence[Photo]) -> tuple[list[Photo], list[Photo]]:
    """The photos to train on, and the last sixth of each class: at least one."""
    cuts = [(group, -max(len(group) // 6, 1)) for group in _by_class(photos).values()]
    return [p for group, cut in cuts for p in group[:cut]], [p for group, cut in cuts for p in group[cut:]]


def _by_class(photos: Sequence[Photo]) -> dict[str, list[Photo]]:
    classes: dict[str, list[Photo]] = {}
    for photo in photos:
        classes.setdefault(photo.label, []).append(photo)
    return classes


READERS: Mapping[str, Callable[[Path], Dataset]] = {
    "cifar100": cifar100,
    "mini-imagenet": mini_imagenet,
    "cub200": cub200,
    "fishshot1k": fishshot1k,
}
