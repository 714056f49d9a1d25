"""Finding the files that a label export names. Its paths are another machine's, which may ignore case."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}


def split_named(name: str) -> str | None:
    """The split that a name stands for, as in `Validation`, `instances_val2017` or `obj_train_data`."""
    words = re.findall("[a-z]+", name.lower())
    return next((split for split, names in SPLITS.items() if any(word in names for word in words)), None)


def is_split(name: str, split: str | None = None) -> bool:
    """Whether a folder or a list of that name is the split, or any split."""
    word = re.sub(r"^obj_(.+)_data$|20\d\d$", r"\1", name.lower())
    return any(word in names for each, names in SPLITS.items() if split in (each, None))


def parts_of(written: str) -> list[str]:
    return [part for part in re.split(r"[\\/]", written) if part not in ("", ".")]


class Locator:
    """It lists each folder once, so make a new one for each reading."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def below(self, folder: Path, *parts: str) -> Path | None:
        """What Windows or macOS would open at that path."""
        if os.path.exists(exact := folder.joinpath(*parts)):  # noqa: PTH110 (Path's raises for a name too long)
            return exact
        for part in parts:
            if not (name := part if part == ".." else self._listing(folder).get(_folded(part))):
                return None
            folder /= name
        return folder if folder.exists() else None

    def folders(self, root: Path, names: Iterable[str]) -> list[Path]:
        """Those that exist."""
        return [found for name in names if (found := self.below(root, *parts_of(name))) and found.is_dir()]

    def find(self, written: str, folders: Sequence[Path], least: int = 1) -> Path | None:
        """The longest end of the path, of at `least` so many parts, that is in one of `folders`."""
        parts = parts_of(written)
        if written.startswith("/") and (found := self.below(Path("/"), *parts)):
            return found
        for start in range(max(len(parts) - least, 0) + 1):
            for folder in folders:
                if found := self.below(folder, *parts[start:]):
                    return found
        return None

    def find_all(self, written: Sequence[str], folders: Sequence[Path]) -> list[Path | None]:
        """Paths that differ never give one file, as a/1.jpg and b/1.jpg could by their ends."""
        found = [self.find(each, folders) for each in written]
        owners = Counter(path for path, _ in set(zip(found, written, strict=True)))
        return [path if owners[path] == 1 else None for path in found]

    def _listing(self, folder: Path) -> dict[str, str]:
        if folder not in self._listings:
            names = os.listdir(folder) if folder.is_dir() and os.access(folder, os.R_OK) else []  # noqa: PTH208
            self._listings[folder] = {_folded(name): name for name in names}
        return self._listings[folder]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
