"""The galleries that are tried, and the photos that each is asked about."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fbn_benchmarks.fscil.protocol import Classes, Protocol
from fbn_benchmarks.latency.photos import five_shots
from fbn_runtime.data.folders import class_folders
from fbn_runtime.data.images import ImageSource, read_image
from fbn_runtime.head.fitting import spread

SHOTS = 5
POOL = 7  # photos of a class that shots are drawn from; few, since each is embedded in all its views
CORRECTIONS = 100


class Photos(NamedTuple):
    """For each class, the photos that its shots are drawn from, and others to ask about."""

    pool: Classes
    queries: Classes

    def only(self, names: list[str]) -> "Photos":
        return Photos(*({name: part[name] for name in names} for part in self))

    def shots(self, name: str, count: int, random: Generator) -> list[ImageSource]:
        return [self.pool[name][index] for index in random.permutation(len(self.pool[name]))[:count]]


@dataclass(frozen=True)
class Trial:
    """`queries` of a class that is neither among `shots` nor in the `base` are strangers.

    Of the `lessons`, up to `CORRECTIONS` that a method gets wrong are added to their classes.
    """

    shots: dict[str, list[ImageSource]]
    queries: Classes
    base: Classes = field(default_factory=dict)
    negatives: list[ImageSource] = field(default_factory=list)
    lessons: Classes = field(default_factory=dict)


@dataclass(frozen=True)
class Data:
    """Every other class of `everyday` and `grocery`. For choosing settings, the others, and only the base of `fish`."""

    everyday: Photos
    grocery: Photos
    fish: Protocol

    @classmethod
    def read(cls, root: Path, validate: bool) -> "Data":
        def half(photos: Photos) -> Photos:
            return photos.only(sorted(photos.pool, key=str.casefold)[not validate :: 2])

        everyday = class_folders(root / "everyday").items()
        parts = ({name: paths[part] for name, paths in everyday} for part in (slice(POOL), slice(POOL, None)))
        grocery = (class_folders(root / "grocery", split) for split in ("train", "test"))
        fish = Protocol.validation(root / "fish23") if validate else Protocol.read(root / "fish23")
        return cls(half(Photos(*parts)), half(Photos(*grocery)), fish)


def cases(data: Data) -> dict[str, Callable[[Generator], Trial]]:
    everyday, protocol = data.everyday, data.fish
    fish = Photos({name: spread(paths, 2 * POOL) for name, paths in protocol.train.items()}, protocol.test)
    base, new = protocol.base, protocol.classes[protocol.seen[0] :]

    def burst(random: Generator) -> Trial:
        trial = draw(everyday, 1, 1, random)
        return replace(trial, shots={name: [*five_shots(read_image(shot))] for name, (shot,) in trial.shots.items()})

    def with_odd_shot(random: Generator) -> Trial:
        """It is a photo of groceries."""
        (name, shots), *_ = (trial := draw(everyday, 2, SHOTS, random)).shots.items()
        odd = draw(data.grocery, 1, 1, random).shots.popitem()[1]
        return replace(trial, shots=trial.shots | {name: shots + odd})

    def with_two_looks(random: Generator) -> Trial:
        """Ten kinds of object under five names."""
        names = list((trial := draw(everyday, 10, SHOTS, random)).shots)
        shots, queries = dict(trial.shots), dict(trial.queries)
        for name, other in zip(names[::2], names[1::2], strict=True):
            shots[name], queries[name] = shots[name] + shots.pop(other), queries[name] + queries.pop(other)
        return Trial(shots, queries)

    def all_fish(random: Generator) -> Trial:
        return Trial({name: fish.shots(name, SHOTS, random) for name in new}, fish.queries | everyday.queries, base)

    def five_fish(random: Generator, corrected: bool = False) -> Trial:
        trial = draw(fish.only(list(base)), 5, SHOTS, random)
        queries = {name: fish.queries[name] for name in trial.shots} | everyday.queries
        lessons = {name: spread(base[name], CORRECTIONS) for name in trial.shots if corrected}
        return replace(trial, queries=queries, lessons=lessons)

    def unseen_fish(random: Generator, negatives: int = 0) -> Trial:
        return Trial({}, fish.queries, base, [shot for name in new for shot in fish.shots(name, negatives, random)])

    return {
        "everyday, 1 class of 1 shot": partial(draw, everyday, 1, 1),
        "everyday, 1 class of a burst": burst,
        "everyday, 5 classes of 1 shot": partial(draw, everyday, 5, 1),
        **{
            f"{name}, {classes} class{'es' * (classes > 1)} of 5 shots{words}": partial(
                draw, photos, classes, SHOTS, **options
            )
            for name, photos in (("everyday", everyday), ("grocery", data.grocery))
            for classes in (1, 5, 20)
            for words, options in (("", {}), (', "not this"', {"negatives": SHOTS}), (", fish base", {"base": base}))
            if "base" not in options or (photos is everyday and classes > 1)
        },
        "everyday, 2 classes of 5 shots": partial(draw, everyday, 2, SHOTS),
        "everyday, 2 classes, one with an odd shot": with_odd_shot,
        "everyday, 5 classes of two looks": with_two_looks,
        "all fish, against everyday objects": all_fish,
        "5 fish with no base, against everyday objects": five_fish,
        f"5 fish with no base, after {CORRECTIONS} corrections": partial(five_fish, corrected=True),
        "base fish, against unseen species": unseen_fish,
        'base fish, against unseen species, "not this"': partial(unseen_fish, negatives=SHOTS),
    }


def draw(
    photos: Photos, classes: int, shots: int, random: Generator, negatives: int = 0, base: Classes | None = None
) -> Trial:
    """So many random classes, or all but one. The rest are strangers, with so many "not this" photos each."""
    classes = min(classes, len(photos.pool) - 1)
    names = [str(name) for name in random.permutation(np.array(list(photos.pool)))]
    known = {name: photos.shots(name, shots, random) for name in names[:classes]}
    others = [shot for name in names[classes:] for shot in photos.shots(name, negatives, random)]
    return Trial(known, photos.queries, base or {}, others)
