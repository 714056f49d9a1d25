"""`fbn-bench unknown`."""

import re
from pathlib import Path

import click

from fbn_benchmarks.results import results_file, write_json
from fbn_plugins.files import cache_dir
from fbn_runtime.backends import open_backend
from fbn_runtime.bundle import Bundle
from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command, echo


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--data", type=PATH, required=True, metavar="DIR", help="Holds everyday/, grocery/ and fish23/.")
@click.option("--model", type=PATH, default="model.fbn", envvar="FBN_MODEL", help="Any base classes must be fish23's.")
@click.option(
    "--draws", type=click.IntRange(1), default=20, help="Of the classes and their shots; more for one or two classes."
)
@click.option("--base-photos", type=click.IntRange(10), default=100, help="Of each fish, if the model has no base.")
@click.option("--keep", type=click.FloatRange(0, 1, min_open=True), help="In place of fbn's default.")
@click.option("--only", metavar="REGEX", default="", help="Run the cases whose names match.")
@click.option("--validate", is_flag=True, help="Use the classes that settings are chosen on.")
@click.option("--out", type=results_file, metavar="FILE", default="unknown.json", help="The results.")
def unknown(
    data: Path, model: Path, draws: int, base_photos: int, keep: float | None, only: str, validate: bool, out: Path
) -> None:
    """Per cent of known objects that get a label, and of strangers, by default and under two plain rules."""
    from fbn_benchmarks.remembering import Remembering
    from fbn_benchmarks.unknown import cases, run
    from fbn_benchmarks.unknown.methods import Embedder

    bundle, photos = Bundle.load(model), cases.Data.read(data, validate)
    photos.fish.check_base(bundle.base_classes)
    plain = open_backend("auto", bundle)
    backend = Remembering(plain, cache_dir() / "embeddings" / f"{bundle.model_id}-{plain.precision}.npz")
    embedder = Embedder(bundle, backend, base_photos)
    methods, results = run.methods(embedder, cases.Data.read(data, validate=True).everyday, draws, keep), {}
    echo(f"| Kept (right) / admitted | {' | '.join(methods)} |\n|{'---|' * (1 + len(methods))}")
    for name, case in cases.cases(photos).items():
        if re.search(only, name):
            row = results[name] = {key: run.measure(method, case, embedder, draws) for key, method in methods.items()}
            cells = ("{kept:.1f} ({right:.1f}) / {admitted:.1f}".format(**each) for each in row.values())
            echo(f"| {name} | {' | '.join(cells)} |")
            backend.save()
    setting = {"model": bundle.source, "precision": plain.precision, "draws": draws, "base_photos": base_photos}
    write_json(out, setting | {"keep": keep, "validate": validate, "cases": results})
