"""The incremental protocol: which classes arrive in which session, and with which shots."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import numpy as np

from fbn_runtime.data.folders import class_folders, has_split
from fbn_runtime.data.names import class_name, natural_order
from fbn_runtime.data.scenes import read_text
from fbn_runtime.errors import FbnError

Classes: TypeAlias = dict[str, list[Path]]

USUAL_SHOTS = 5
TAIL_SHARE, LONGEST_TAIL = 0.2, 100  # of a class's training photos, to stand for its test photos


@dataclass(frozen=True)
class Protocol:
    """`sessions` name the classes that each brings; the first brings the base classes.

    `official` holds the listed shots of each later session, if there are lists.
    """

    train: Classes
    test: Classes
    sessions: list[list[str]]
    official: list[Classes] | None = None

    @classmethod
    def read(cls, root: Path, base_classes: Sequence[str] = ()) -> "Protocol":
        """From `train/`, `test/` and `sessions/*.txt`. Without those lists, one session brings all new classes."""
        if not has_split(root, "test"):
            raise FbnError(f"{root} has no train/ and test/; expected both, with a sub-folder for each class.")
        train, test, lists = class_folders(root, "train"), class_folders(root, "test"), _read_lists(root)
        sessions = [list(session) for session in lists]
        sessions = sessions or [list(base_classes), [name for name in train if name not in base_classes]]
        if len(sessions) < 2 or not all(sessions):
            raise FbnError(
                f"{root} gives no base classes or no new ones. List them in sessions/, or name a model that has some."
            )
        _require(root, sessions, train, test)
        official = [{name: _find(stems, train[name]) for name, stems in session.items()} for session in lists[1:]]
        protocol = cls(train, test, sessions, official or None)
        protocol.check_base(base_classes)
        return protocol

    @classmethod
    def validation(cls, root: Path) -> "Protocol":
        """For choosing settings, from the base classes' training photos alone. Without lists, all classes are base.

        Every third class pretends to be new, and the tail of each class pretends to be test photos. A tail, since
        neighbouring files are often frames of one clip.
        """
        folders, lists = class_folders(root), _read_lists(root)
        names = list(lists[0] if lists else folders)
        _require(root, [names], folders)
        if len(names) < 3 or any(len(folders[name]) < 2 for name in names):
            raise FbnError(f"Validation needs three base classes or more, with two photos each, and {root} lacks them.")
        new = names[2::3]
        ways = len(lists[1]) if len(lists) > 1 and lists[1] else len(new)
        kept = {name: -min(max(int(TAIL_SHARE * len(folders[name])), 1), LONGEST_TAIL) for name in names}
        return cls(
            {name: folders[name][: kept[name]] for name in names},
            {name: folders[name][kept[name] :] for name in names},
            [[name for name in names if name not in new], *(new[i : i + ways] for i in range(0, len(new), ways))],
        )

    @property
    def classes(self) -> list[str]:
        """In order of arrival."""
        return [name for session in self.sessions for name in session]

    @property
    def seen(self) -> list[int]:
        """How many classes are known after each session."""
        return np.cumsum([len(session) for session in self.sessions]).tolist()

    @property
    def base(self) -> Classes:
        """The photos to train on."""
        return {name: self.train[name] for name in self.sessions[0]}

    @property
    def shots(self) -> int:
        """As many as the lists give a new class."""
        return (
            max(len(paths) for session in self.official for paths in session.values()) if self.official else USUAL_SHOTS
        )

    def check_base(self, base_classes: Sequence[str]) -> None:
        """A model's base classes, if it has any, must be the protocol's."""
        if base_classes and (odd := sorted(set(base_classes) ^ set(self.sessions[0]))):
            raise FbnError(
                f"The model's base classes are not those of the first session: only one of them has {odd[0]!r}. "
                "Train or export it with just those."
            )

    def draw(self, shots: int, seed: int) -> list[Classes]:
        """For each session after the first, random shots of its classes."""
        random = np.random.default_rng(seed)
        return [
            {name: [self.train[name][i] for i in random.permutation(len(self.train[name]))[:shots]] for name in session}
            for session in self.sessions[1:]
        ]


def _require(root: Path, sessions: list[list[str]], *splits: Classes) -> None:
    names = [name for session in sessions for name in session]
    for name in names:
        if not all(name in split for split in splits):
            raise FbnError(f"{root} lacks the class {name!r} in train/ or in test/.")
        if names.count(name) > 1:
            raise FbnError(f"{root} lists the class {name!r} in two sessions; expected it in one.")


def _find(stems: list[str], photos: list[Path]) -> list[Path]:
    """By stem, since a copy of a data set is often stored in another format than its lists name."""
    by_stem = {path.stem: path for path in photos}
    for stem in stems:
        if stem not in by_stem:
            raise FbnError(f"sessions/ lists the shot {stem!r}, and {photos[0].parent} has no such photo.")
    return [by_stem[stem] for stem in stems]


def _read_lists(root: Path) -> list[dict[str, list[str]]]:
    return [_listed_photos(path) for path in session_lists(root / "sessions")]


def session_lists(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.txt"), key=lambda path: natural_order(path.name))


def listed_lines(path: Path) -> list[str]:
    """Those that are not blank."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def _listed_photos(path: Path) -> dict[str, list[str]]:
    """The stems of each class's photos. Each line is the path of a photo, in its class's folder."""
    stems: dict[str, list[str]] = {}
    for line in listed_lines(path):
        photo = PureWindowsPath(line)  # knows both kinds of slash
        if len(photo.parts) < 2:
            raise FbnError(f"{path} has the line {line!r}; expected a path such as train/cod/1.jpg.")
        stems.setdefault(photo.parts[-2], []).append(photo.stem)
    return {class_name(folder): photos for folder, photos in stems.items()}
