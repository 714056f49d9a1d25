"""`fbn-bench picture`."""

import itertools
import math
import textwrap
from pathlib import Path

import click
import numpy as np

from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Group, echo, progress_bar
from fbn_runtime.data.folders import class_folders, has_split, require_images
from fbn_runtime.errors import FbnError
from fbn_runtime.preprocessing import Preprocessing

SHOWN_SIZE = 192

model_option = click.option("--model", type=PATH, default="model.safetensors", help="A checkpoint.")


@click.group(cls=Group, context_settings={"show_default": True})
def picture() -> None:
    """Draw what a network has learnt, as PNG, SVG or PDF."""


@picture.command()
@model_option
@click.option("--data", type=PATH, required=True, help="Class folders. Of train/ and test/, test/ is drawn.")
@click.option("--photos", type=click.IntRange(1), default=2000, help="At most so many, shared among the classes.")
@click.option("--out", type=PATH, default="tsne.png")
def tsne(model: Path, data: Path, photos: int, out: Path) -> None:
    """The embeddings of photos, laid out in a plane by t-SNE. A star marks a class that was not trained on."""
    from matplotlib.figure import Figure

    from fbn_benchmarks.pictures.drawing import draw_tsne
    from fbn_runtime.evaluation.plots import save
    from fbn_training.checkpoint import Checkpoint

    checkpoint, classes = Checkpoint.load(model), class_folders(data, "test" if has_split(data, "test") else "train")
    embedder, most = checkpoint.embedder, max(photos // len(classes), 1)
    vectors = {}
    for name, paths in progress_bar(classes.items(), "Embedding"):
        pixels, _ = embedder.preprocessing.read_all(paths[:: math.ceil(len(paths) / most)])
        if not len(pixels):
            raise FbnError(f"The class {name!r} has no usable image. Mend or remove its folder.")
        vectors[name if name in checkpoint.base.names else f"{name}*"] = embedder.embed(pixels)
    labels = np.repeat(np.arange(len(vectors)), [len(each) for each in vectors.values()])
    figure = Figure(figsize=(7, 7))
    draw_tsne(figure.subplots(), np.concatenate(list(vectors.values())), labels, list(vectors))
    save(figure, out)
    echo(f"Wrote {out}")


@picture.command()
@model_option
@click.option("--out", type=PATH, default="filters.png")
def filters(model: Path, out: Path) -> None:
    """The first layer's strongest filters, under each of the bank's transforms."""
    from fbn_benchmarks.pictures.drawing import filter_bank
    from fbn_runtime.evaluation.plots import save
    from fbn_training.checkpoint import Checkpoint

    save(filter_bank(Checkpoint.load(model).embedder), out)
    echo(f"Wrote {out}")


@picture.command()
@click.argument("images", type=PATH, nargs=-1, required=True)
@model_option
@click.option("--photos", type=click.IntRange(1, 64), default=8, help="At most so many are drawn.")
@click.option("--out", type=PATH, default="activation.png")
def activation(images: tuple[Path, ...], model: Path, photos: int, out: Path) -> None:
    """Class activation maps: the places in each of IMAGES that speak for its likeliest base class."""
    from fbn_benchmarks.pictures.activation import activation_maps
    from fbn_benchmarks.pictures.drawing import overlays
    from fbn_runtime.evaluation.plots import save
    from fbn_training.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(model)
    pixels, paths = checkpoint.embedder.preprocessing.read_all(list(itertools.islice(require_images(images), photos)))
    if not paths:
        raise FbnError("None of these images can be read.")
    names, maps = activation_maps(checkpoint, pixels)
    shown, _ = Preprocessing(SHOWN_SIZE).read_all(paths)
    save(overlays(list(shown), maps, [textwrap.fill(name, 20) for name in names]), out)
    echo(f"Wrote {out}")
