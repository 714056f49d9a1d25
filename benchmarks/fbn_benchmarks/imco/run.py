"""The ablation over several seeds. Networks and figures are kept in a folder, so a stopped run goes on."""

import json
import logging
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from fbn_benchmarks.fscil.figures import Figures, mean, summary
from fbn_benchmarks.fscil.protocol import Classes, Protocol
from fbn_benchmarks.imco.trial import Trial, read_photos
from fbn_benchmarks.results import write_json
from fbn_benchmarks.timed_training import timed_training
from fbn_runtime.console import Progress
from fbn_training.checkpoint import Checkpoint
from fbn_training.classification.trainer import ClassifierTrainer
from fbn_training.data.photos import Photos
from fbn_training.distributed import ONE_PROCESS
from fbn_training.loop.implanting import first_episodic_epoch
from fbn_training.loop.run import EarlierRun, describe, save_snapshot
from fbn_training.models.resnet import Architecture
from fbn_training.recipe import Recipe

BASELINE, IMPLANTING = "baseline", "Implanting"


def ablation(
    protocol: Protocol,
    recipe: Recipe,
    rates: dict[str, float],
    seeds: int,
    draws: int | None,
    work: Path,
    progress: Progress,
) -> list[dict[str, Any]]:
    """A row for each method and head. Each seed has its own `draws` of shots, or else the listed ones."""
    photos = cache(lambda: read_photos(protocol, Architecture.of(recipe).preprocessing))
    count = sum(len(paths) for split in (protocol.train, protocol.test) for paths in split.values())
    by_seed = []
    for seed in range(seeds):
        seeded, path = replace(recipe, seed=seed), work / f"seed{seed}.json"
        settings = {"recipe": asdict(seeded), "rates": rates, "draws": draws, "photos": count}
        if not path.exists() or json.loads(path.read_bytes())["settings"] != settings:
            logging.getLogger("fbn").info("Seed %d of %d.", seed + 1, seeds)
            networks = train_both(protocol, seeded, work, progress)
            figures = _measure(networks, seeded, photos(), _shots(protocol, seed, draws), rates, progress)
            write_json(path, {"settings": settings, "figures": figures})
        by_seed.append(json.loads(path.read_bytes())["figures"])
    rows = []
    for method, heads in by_seed[0].items():
        for head in heads:
            found = [figures[method][head] for figures in by_seed]
            row = {"method": method, "head": head} | summary(found, ("last", "base", "new"))
            row["last_by_seed"] = [each["last"] for each in found]
            rows.append(row | {"rate": rates.get(method), "seeds": seeds, "draws": draws})
    return rows


def train_both(protocol: Protocol, recipe: Recipe, work: Path, progress: Progress) -> dict[str, Path]:
    """The checkpoints without and with Implanting, after equal numbers of steps."""
    recipes = {name: replace(recipe, implanting=name == IMPLANTING) for name in (BASELINE, IMPLANTING)}
    paths = {name: work / f"seed{recipe.seed}-{name.lower()}.safetensors" for name in recipes}
    if not recipe.teacher and not any(map(EarlierRun.find, paths.values())):
        # Until the episodes begin the two runs are the same, so that part is run once, and both resume from it.
        photos = Photos.read(protocol.base, Architecture.of(recipe).preprocessing, progress)
        trained, _ = photos.split(recipe.hold_out)
        trainer = ClassifierTrainer(recipes[BASELINE], trained.pixels, trained.labels, ONE_PROCESS.device)
        while trainer.epoch < first_episodic_epoch(trainer.epochs):
            trainer.run_epoch(progress)
            for name, path in paths.items():
                save_snapshot(path, describe(recipes[name], photos, ()), trainer.state())
    for name, path in paths.items():
        timed_training(protocol.base, recipes[name], path, progress)
    return paths


def _shots(protocol: Protocol, seed: int, draws: int | None) -> list[list[Classes]]:
    if draws is None and protocol.official:
        return [protocol.official]
    return [protocol.draw(protocol.shots, seed * (draws or 1) + draw) for draw in range(draws or 1)]


def _measure(
    networks: dict[str, Path],
    recipe: Recipe,
    photos: tuple[Photos, Photos],
    shots: list[list[Classes]],
    rates: dict[str, float],
    progress: Progress,
) -> dict[str, dict[str, Figures]]:
    """By method and head, as a mean over the draws of `shots`. All tuning starts from the implanted network."""
    figures = {}
    for name, path in networks.items():
        checkpoint = Checkpoint.load(path)
        checkpoint.embedder.to(ONE_PROCESS.device)
        trial = Trial(checkpoint, recipe, *photos)
        draws = [trial.measure(draw, rates if name == IMPLANTING else {}, name) for draw in progress(shots, name)]
        for method, heads in draws[0].items():
            figures[method] = {head: mean([draw[method][head] for draw in draws]) for head in heads}
    return figures
