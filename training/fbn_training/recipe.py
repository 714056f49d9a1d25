"""Every setting of a training run, and the TOML file that holds them. Needs no torch."""

import dataclasses
import difflib
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fbn_plugins.bank import FORMS
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import MAX_SIZE
from fbn_training import transforms

S = TypeVar("S", bound="Settings")


class Layout(NamedTuple):
    """The `blocks` in each stage, its width as a multiple of the first's, and the convolutions in a block."""

    blocks: tuple[int, ...]
    growth: tuple[float, ...]
    depth: int = 2


LAYOUTS = {
    "resnet8": Layout((1, 1, 1), (1, 2, 4)),
    "resnet12": Layout((1, 1, 1, 1), (1, 2.5, 5, 10), depth=3),
    "resnet14": Layout((2, 2, 2), (1, 2, 4)),
    "resnet18": Layout((2, 2, 2, 2), (1, 2, 4, 8)),
    "resnet20": Layout((3, 3, 3), (1, 2, 4)),
}
BACKBONES = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}  # a detector's, as timm names them
TIMM = "timm:"
MIN_SIZE = 8
DETECTOR_SIZES = range(64, MAX_SIZE + 1, 32)
TRANSFORM_SETS = ("none", *transforms.NAMES)
# How `fbn-train --from` holds the weights back, and the rate that suits each way.
FUSION_RATES = {"plain": 0.01, "importance": 0.002, "guided": 0.001}
DEFAULT_FUSION = "importance"
DETECTOR_RATE = 0.001


def _setting(default: Any, expected: str, accepts: Callable[[Any], bool]) -> Any:
    return field(default=default, metadata={"expected": expected, "accepts": accepts})


def _number(default: float | None, low: float, high: float = math.inf, whole: bool = False) -> Any:
    def accepts(value: Any) -> bool:
        return type(value) in ((int,) if whole else (int, float)) and low <= value <= high and value < math.inf

    span = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    return _setting(default, f"a {'whole ' * whole}number {span}", accepts)


def _choice(default: str | None, choices: tuple[str, ...]) -> Any:
    return _setting(default, f"one of {', '.join(choices)}", choices.__contains__)


def _switch(default: bool) -> Any:
    return _setting(default, "true or false", lambda value: isinstance(value, bool))


@dataclass(frozen=True)
class Settings:
    """Fields that check themselves."""

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            value = getattr(self, setting.name)
            if value is not setting.default and not setting.metadata["accepts"](value):
                raise FbnError(f"{setting.name} is {value!r}; expected {setting.metadata['expected']}.")

    @classmethod
    def from_mapping(cls: type[S], settings: Mapping[str, Any]) -> S:
        known = [setting.name for setting in dataclasses.fields(cls)]
        for key in settings:
            if key not in known:
                nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
                raise FbnError(f"There is no setting {key!r}. The nearest is {nearest!r}.")
        return cls(**settings)

    @classmethod
    def load(cls: type[S], path: Path) -> S:
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib  # here, since the base install lacks it and must still serve --help

        try:
            return cls.from_mapping(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise FbnError(f"{path} is not TOML in UTF-8: {error}.") from error
        except FbnError as error:
            raise FbnError(f"{path}: {error}") from error


@dataclass(frozen=True)
class Recipe(Settings):
    """docs/training.md describes each setting. One that is None is worked out from the others or the data."""

    arch: str = _choice("resnet8", tuple(LAYOUTS))
    size: int = _number(48, MIN_SIZE, MAX_SIZE, whole=True)
    grid: int = _number(32, MIN_SIZE, MAX_SIZE, whole=True)
    width: int = _number(64, 1, 2048, whole=True)
    transforms: str | list = _setting(  # noqa: RUF009 (it makes a field)
        "rot4",
        f"a list of 3×3 matrices, or one of {', '.join(TRANSFORM_SETS)}",
        lambda value: isinstance(value, list) or value in TRANSFORM_SETS,
    )
    form: str | None = _choice(None, FORMS)
    invariant: bool = _switch(True)
    upright: bool = _switch(False)

    epochs: int | None = _number(None, 1, whole=True)
    batch_size: int = _number(32, 2, whole=True)
    learning_rate: float = _number(0.02, 1e-6, 1)
    weight_decay: float = _number(0.02, 0, 1)
    scale: float = _number(16, 1, 100)
    projection: bool = _switch(True)
    smoothing: float = _number(0, 0, 0.9)
    gamma: float = _number(0.1, 0)
    implanting: bool = _switch(False)
    hold_out: float = _number(0.1, 0, 0.5)
    shot_correction: float = _number(1, 0, 2)
    seed: int = _number(0, 0, 2**32 - 1, whole=True)

    crop: float = _number(0.55, 0.1, 1)
    rotation: float = _number(45, 0, 180)
    mirror: bool = _switch(True)
    colour: float = _number(0.4, 0, 1)
    erase: float = _number(0, 0, 0.9)
    shift: int = _number(0, 0, MAX_SIZE, whole=True)
    cutmix: float = _number(0, 0, 1)

    teacher: str | None = _setting(None, f"{TIMM}NAME", lambda value: isinstance(value, str) and value.startswith(TIMM))
    teacher_views: int | None = _number(None, 1, whole=True)

    compact: bool = _switch(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.transforms, list):
            object.__setattr__(self, "transforms", transforms.checked(self.transforms).tolist())

    def matrices(self) -> list[list[list[float]]]:
        """The transforms as (copies, 3, 3). A plain network has none."""
        if isinstance(self.transforms, list):
            return self.transforms
        return [] if self.transforms == "none" else transforms.named(self.transforms).tolist()

    def teacher_views_for(self, photos: int) -> int:
        return self.teacher_views or min(max(round(10_000 / photos), 2), 30)

    def epochs_for(self, photos: int) -> int:
        """By default, enough for a small set to get its steps, and never few enough to starve a large one."""
        return self.epochs or min(max(round(2500 / math.sqrt(photos)), 30), 200)


@dataclass(frozen=True)
class DetectorRecipe(Settings):
    """docs/detection.md describes each setting."""

    arch: str = _choice("resnet18", tuple(BACKBONES))
    size: int = _setting(
        512, f"a multiple of 32, from 64 to {MAX_SIZE}", lambda value: type(value) is int and value in DETECTOR_SIZES
    )
    width: int = _number(96, 8, 1024, whole=True)
    hidden: int = _number(256, 8, 4096, whole=True)

    epochs: int | None = _number(None, 1, whole=True)
    batch_size: int = _number(8, 2, whole=True)
    learning_rate: float = _number(0.01, 1e-6, 1)
    weight_decay: float = _number(0.05, 0, 1)
    implanting: bool = _switch(True)
    hold_out: float = _number(0.05, 0, 0.5)
    seed: int = _number(0, 0, 2**32 - 1, whole=True)

    mirror: bool = _switch(True)
    colour: float = _number(0.4, 0, 1)

    def epochs_for(self, scenes: int) -> int:
        return self.epochs or min(max(round(500 / math.sqrt(scenes)), 8), 100)
