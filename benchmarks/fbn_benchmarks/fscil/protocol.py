"""The incremental protocol: which classes arrive in which session, and with which shots."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from fbn_runtime.errors import FbnError
from fbn_runtime.folders import class_folders, has_split
from fbn_runtime.names import class_name, natural_order


@dataclass(frozen=True)
class Protocol:
    """`sessions` name the classes that each brings; the first brings the base classes."""

    train: dict[str, list[Path]]
    test: dict[str, list[Path]]
    sessions: list[list[str]]

    @classmethod
    def read(cls, root: Path, base_classes: tuple[str, ...]) -> "Protocol":
        """From `train/`, `test/` and `sessions/*.txt`. Without those lists, one session brings all new classes."""
        if not has_split(root, "test"):
            raise FbnError(f"{root} has no train/ and test/; expected both, with a sub-folder for each class.")
        train, test = class_folders(root, "train"), class_folders(root, "test")
        lists = sorted((root / "sessions").glob("[!.]*.txt"), key=lambda path: natural_order(path.name))
        sessions = [_listed_classes(path) for path in lists]
        sessions = sessions or [list(base_classes), [name for name in train if name not in base_classes]]
        if len(sessions) < 2 or not all(sessions):
            raise FbnError(f"{root} and the model give no base classes or no new ones; expected some of each.")
        for name in (name for session in sessions for name in session):
            if name not in train or name not in test:
                raise FbnError(f"{root} lacks the class {name!r} in train/ or in test/.")
        if base_classes and set(base_classes) != set(sessions[0]):
            raise FbnError(f"The model's base classes are not those of {lists[0]}. Export it with just those.")
        return cls(train, test, sessions)

    @property
    def classes(self) -> list[str]:
        """In order of arrival."""
        return [name for session in self.sessions for name in session]

    def draw(self, shots: int, seed: int) -> list[dict[str, list[Path]]]:
        """For each session after the first, random shots of its classes."""
        random = np.random.default_rng(seed)
        return [
            {name: [self.train[name][i] for i in random.permutation(len(self.train[name]))[:shots]] for name in session}
            for session in self.sessions[1:]
        ]


def _listed_classes(path: Path) -> list[str]:
    """Each line is the path of a photo, in its class's folder."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise FbnError(f"{path} is not UTF-8 text. Save it as that.") from error
    names = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not (folder := PureWindowsPath(line.strip()).parent.name):  # knows both kinds of slash
                raise FbnError(f"{path}, line {number}, is {line!r}; expected a path such as train/cod/1.jpg.")
            names.append(class_name(folder))
    return list(dict.fromkeys(names))
