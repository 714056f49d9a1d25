"""`make demo`: train, export and enrol a new class from five shots, by running the real commands."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from fbn_benchmarks import drawn_fish
from fbn_runtime.console import Command
from fbn_runtime.data.folders import class_folders, find_images, has_split
from fbn_runtime.errors import FbnError

PACKAGES = {"fbn-train": "fbn_training", "fbn-export": "fbn_export", "fbn-edge": "fbn_runtime"}
SHOTS = 5
TRAIN_PHOTOS, TEST_PHOTOS = 100, 40  # of each class, at most
PHOTOS_SHOWN, MAX_EPOCHS = 12_000, 20  # about a minute of training on two cores
MARKER = ".fbn-demo"
PRODUCTS = ("base", "shots", "photos", "model.*", "gallery.db*")


@click.command(cls=Command)
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Class folders of real photos. The last class is the new one.  [default: drawn fish]",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/demo",
    show_default=True,
    metavar="DIR",
    help="Where to work: an empty folder, or an earlier demo's.",
)
def main(data: Path | None, out: Path) -> None:
    """Train a network, export it, and teach it a new class from five shots."""
    new = _copy_photos(data, out) if data else _draw_photos(out)
    click.echo(f"Working in {out}. The network never sees {new} in training.")

    epochs = np.clip(PHOTOS_SHOWN // len(list(find_images([out / "base"]))), 1, MAX_EPOCHS)
    _run(out, "fbn-train", "--data", "./base", "--epochs", str(epochs))
    _run(out, "fbn-export", "--to", "onnx")
    before = _evaluate(out, new)
    _run(out, "fbn-edge", "enroll", "--class", new, "--images", "./shots")
    after = _evaluate(out, new)
    example = next(find_images([out / "photos" / new]))
    _run(out, "fbn-edge", "predict", f"./photos/{new}/{example.name}")

    click.secho(f"\nAccuracy on {'real photos' if data else 'drawn fish'} kept for testing", bold=True)
    width = max(map(len, before))
    click.echo(f"{'':{width}}  before   after enrolling")
    for row in before:
        click.echo(f"{row:{width}}  {before[row]:6.1%}  {after[row]:6.1%}")


def _draw_photos(out: Path) -> str:
    """Fill base/, shots/ and photos/, and return the name of the new class."""
    *base, new = drawn_fish.KINDS
    _clear(out)
    click.echo("These fish are drawn by a program, and are far easier than real photos.")
    drawn_fish.draw_folders(out / "base", base, TRAIN_PHOTOS, seed=0)
    drawn_fish.draw_folders(out / "photos", drawn_fish.KINDS, TEST_PHOTOS, seed=1)
    (drawn_fish.draw_folders(out, [new], SHOTS, seed=2) / new).rename(out / "shots")
    return new


def _copy_photos(data: Path, out: Path) -> str:
    """As `_draw_photos`. Without test/, the last fifth of each class is kept for testing."""
    if data.resolve().is_relative_to(out.resolve()) or out.resolve().is_relative_to(data.resolve()):
        raise FbnError(f"One of {data} and {out} is inside the other. Choose another folder with --out.")
    train = class_folders(data)
    if has_split(data, "test"):
        test = {name: paths for name, paths in class_folders(data, "test").items() if name in train}
    else:
        test = {name: paths[max(len(paths) * 4 // 5, SHOTS) :] for name, paths in train.items()}
        train = {name: paths[: len(paths) - len(test[name])] for name, paths in train.items()}
    *base, new = train
    if len(base) < 2 or len(train[new]) < SHOTS or not test.get(new) or not any(map(test.get, base)):
        raise FbnError(
            f"{data} is too small for the demo. It needs three classes with photos to test on, and more than "
            f"{SHOTS} photos of the last one, {new}."
        )

    _clear(out)
    click.echo(f"Using up to {TRAIN_PHOTOS} photos of each class of {data} to train and {TEST_PHOTOS} to test.")
    for name in base:
        _copy(train[name], TRAIN_PHOTOS, out / "base" / name)
    for name, paths in test.items():
        _copy(paths, TEST_PHOTOS, out / "photos" / name)
    _copy(train[new], SHOTS, out / "shots")
    return new


def _copy(paths: Sequence[Path], most: int, folder: Path) -> None:
    for index, path in enumerate(paths[:: max(len(paths) // most, 1)][:most]):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / f"{index:03}_{path.name}")  # nested folders may repeat a name


def _clear(out: Path) -> None:
    """Remove what an earlier demo made, and nothing else."""
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()) and not (out / MARKER).exists():
        raise FbnError(f"{out} holds files that are not the demo's. Choose another folder with --out.")
    (out / MARKER).touch()
    for path in [path for pattern in PRODUCTS for path in out.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _run(out: Path, command: str, *arguments: str, capture: bool = False) -> str:
    click.secho(f"\n$ {shlex.join([command, *arguments])}", bold=True)
    entry = f"from {PACKAGES[command]}.cli import main; main(prog_name={command!r})"  # needs no PATH
    # The user's own settings would enrol the demo's class in their real gallery.
    theirs = ("FBN_MODEL", "FBN_GALLERY", "FBN_CROP")
    environment = {name: value for name, value in os.environ.items() if name not in theirs}
    environment.setdefault("FBN_BACKEND", "cpu")  # building an engine would take longer than it saves
    done = subprocess.run(
        [sys.executable, "-c", entry, *arguments],
        cwd=out,
        env=environment,
        stdout=subprocess.PIPE if capture else None,
        encoding="utf-8",
    )
    if done.returncode:
        raise FbnError(f"{command} failed, so the demo stops here.")
    return done.stdout


def _evaluate(out: Path, new: str) -> dict[str, float]:
    """The share of photos that got their own class's name, as a mean over classes. "Unknown" is wrong."""
    report = json.loads(_run(out, "fbn-edge", "evaluate", "./photos", "--json", capture=True))
    named = {row["name"]: row["accuracy"] if row["known"] else 0.0 for row in report["classes"]}
    base = [accuracy for name, accuracy in named.items() if name != new]
    if new not in named or not base:
        raise FbnError(f"Too few of the test photos in {out / 'photos'} can be read.")
    overall = float(np.mean(list(named.values())))
    click.echo(f"{overall:.1%} of the photos get the right name, as a mean over {len(named)} classes.")
    return {f"{len(base)} base classes": float(np.mean(base)), f"{new} (new)": named[new], "All": overall}


if __name__ == "__main__":
    main()
