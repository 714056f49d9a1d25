"""Timing ours and its peers in one run, in turns, once their answers agree."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fbn_benchmarks.latency.jetson import Draw, Jetson

WARM_UP_SECONDS = 0.2
TURN_SECONDS = 0.25
PAUSE_SECONDS = 0.05  # thread pools spin for a while after their work, which would slow the next contender
LEAST_TURNS = 3


class NotRun(Exception):
    """A row cannot run on this machine. The message says why, and goes in the table."""


@dataclass(frozen=True)
class Contender:
    """One way to do a race's work.

    `run` does it for one input, and has finished when it returns: on a GPU, it synchronises. It returns the
    answer (labels, or numbers that NumPy can read), or None where answers cannot be compared.
    `probe` gives a further answer, untimed. `stages` is the same work in steps, each fed by the one before.
    `memory` gives bytes, and `reset` undoes a run, untimed. A peer's `target` is how many times faster ours
    means to be.
    """

    name: str
    run: Callable[[Any], Any]
    target: float | None = None
    probe: Callable[[], Any] | None = None
    stages: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    memory: Callable[[], int] | None = None
    reset: Callable[[], Any] = lambda: None


@dataclass(frozen=True)
class Race:
    """Labels must be equal, and numbers within the relative error `tolerance`. An input holds `images`."""

    ours: Contender
    peers: Sequence[Contender]
    inputs: Sequence[Any] = (None,)
    tolerance: float = 1e-3
    images: int = 1


@dataclass(frozen=True)
class Row:
    """`prepare` builds the race when its time comes, or raises `NotRun`."""

    work: str
    prepare: Callable[[], Race]


@dataclass(frozen=True)
class Timing:
    """`speed_up` is this median over ours. `difference` is from our answers, if any were compared."""

    name: str
    runs: int
    median_ms: float
    p99_ms: float
    images_per_second: float
    stages_ms: dict[str, float]
    memory_bytes: int | None
    draw: Draw | None
    speed_up: float
    target: float | None
    difference: float | None
    agrees: bool


@dataclass(frozen=True)
class Result:
    """Ours comes first in `timings`. There are none if there is a reason why it was `not_run`."""

    work: str
    timings: list[Timing]
    not_run: str | None = None


def run_row(row: Row, seconds: float, jetson: Jetson | None = None) -> Result:
    """Time each of the row's contenders for about `seconds`."""
    try:
        race = row.prepare()
    except NotRun as reason:
        return Result(row.work, [], str(reason))
    except ModuleNotFoundError as error:
        return Result(row.work, [], f"{error.name} is not installed.")

    contenders = [race.ours, *race.peers]
    answers = [_answers(contender, race.inputs) for contender in contenders]
    times = _take_turns(contenders, race.inputs, seconds)
    timings = []
    for contender, answer, spent in zip(contenders, answers, times, strict=True):
        median = float(np.median(spent))
        apart = None if contender is race.ours else difference(answers[0], answer)
        calls = _calls(contender, race.inputs)
        timings.append(
            Timing(
                name=contender.name,
                runs=len(spent),
                median_ms=1e3 * median,
                p99_ms=1e3 * float(np.percentile(spent, 99)),
                images_per_second=race.images / median,
                stages_ms=_time_stages(contender, race.inputs, min(seconds, 2 * TURN_SECONDS)),
                memory_bytes=contender.memory() if contender.memory else None,
                draw=jetson.draw((race.images for _ in calls), seconds) if jetson else None,
                speed_up=median / float(np.median(times[0])),
                target=contender.target,
                difference=apart,
                agrees=apart is None or apart <= race.tolerance,
            )
        )
    return Result(row.work, timings)


def difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float | None:
    """The largest over pairs of answers: the relative error of numbers, and 1 for unequal labels or NaN."""
    found = []
    for one, other in zip(ours, theirs, strict=True):
        if one is None or other is None:
            continue
        one, other = np.asarray(one), np.asarray(other)
        if one.dtype.kind == "f" and one.shape == other.shape:
            one, other = one.astype(np.float64), other.astype(np.float64)
            error = np.linalg.norm(one - other) / (np.linalg.norm(one) or 1)
            found.append(float(error) if np.isfinite(error) else 1.0)
        else:
            found.append(float(not np.array_equal(one, other)))
    return max(found, default=None)


def _answers(contender: Contender, inputs: Sequence[Any]) -> list[Any]:
    answers = []
    for item in inputs:
        answers.append(contender.run(item))
        contender.reset()
    return [*answers, contender.probe() if contender.probe else None]


def _calls(contender: Contender, inputs: Sequence[Any]) -> Iterator[float]:
    """The seconds of one call after another, without end."""
    for item in itertools.cycle(inputs):
        start = time.perf_counter()
        contender.run(item)
        spent = time.perf_counter() - start
        contender.reset()
        yield spent


def _turn(calls: Iterator[float], seconds: float) -> list[float]:
    end = time.perf_counter() + seconds
    spent = [next(calls)]
    while time.perf_counter() < end:
        spent.append(next(calls))
    return spent


def _take_turns(contenders: Sequence[Contender], inputs: Sequence[Any], seconds: float) -> list[list[float]]:
    """Short turns, so that heat and other programs weigh on all contenders alike."""
    calls = [_calls(contender, inputs) for contender in contenders]
    for each in calls:
        _turn(each, min(WARM_UP_SECONDS, seconds))
    length = min(TURN_SECONDS, seconds / LEAST_TURNS)
    times: list[list[float]] = [[] for _ in contenders]
    end = time.perf_counter() + seconds * len(contenders)
    turns = 0
    while turns < LEAST_TURNS or time.perf_counter() < end:
        for each, spent in zip(calls, times, strict=True):
            pause = min(PAUSE_SECONDS, length)
            time.sleep(pause)
            end += pause
            turn = _turn(each, length)
            spent += turn[1:] if len(turn) > 2 else turn  # the first call refills the caches
        turns += 1
    return times


def _time_stages(contender: Contender, inputs: Sequence[Any], seconds: float) -> dict[str, float]:
    if not contender.stages:
        return {}
    spent: dict[str, list[float]] = {name: [] for name in contender.stages}
    end = time.perf_counter() + seconds
    while True:
        for value in inputs:
            for name, stage in contender.stages.items():
                start = time.perf_counter()
                value = stage(value)
                spent[name].append(time.perf_counter() - start)
        if time.perf_counter() >= end:
            return {name: 1e3 * float(np.median(times)) for name, times in spent.items()}
