"""`fbn-bench decoding`: what decoding a JPEG at reduced scale changes."""

import io
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

from fbn_benchmarks.latency.photos import SIZES
from fbn_runtime import Recognizer
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo, progress_bar
from fbn_runtime.data.folders import require_images
from fbn_runtime.data.images import read_image


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--model", type=PATH, default="model.fbn", envvar="FBN_MODEL", help="A bundle.")
@click.option("--photos", type=PATH, required=True, help="Photos, which are saved again as JPEGs of 1080p.")
def decoding(model: Path, photos: Path) -> None:
    """Compare embeddings and first choices with those of a full decode and one resize."""
    with tempfile.TemporaryDirectory() as folder, Recognizer(model, Path(folder, "gallery.db")) as fbn:
        size, interpolation = fbn.bundle.preprocessing.size, fbn.bundle.preprocessing.interpolation
        pairs = []
        for path in progress_bar(list(require_images([photos])), "Comparing"):
            read_image(path).resize(SIZES["1080p"]).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            slow = read_image(jpeg.getvalue()).resize((size, size), Image.Resampling[interpolation.upper()])
            pairs.append(fbn.embed([jpeg.getvalue(), slow]))
        distances = [np.linalg.norm(fast - slow) for fast, slow in pairs]
        echo(f"{len(pairs)} photos. Distance: median {np.median(distances):.3f}, largest {max(distances):.3f}.")
        if fbn.bundle.base:
            same = [fast.top[0].label == slow.top[0].label for fast, slow in map(fbn.classify, pairs)]
            echo(f"The same first choice: {np.mean(same):.1%}.")
