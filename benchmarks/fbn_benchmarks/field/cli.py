"""`fbn-bench field`."""

import tempfile
from pathlib import Path

import click

from fbn_benchmarks.results import results_file, write_json
from fbn_runtime.cli.options import PATH, Device
from fbn_runtime.console import Command, echo

PARTS = ("serve", "uploads", "watch", "enrol", "memory", "pack")


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--model", type=PATH, default="model.fbn", envvar="FBN_MODEL", help="A bundle.")
@click.option("--backend", default="auto", envvar="FBN_BACKEND", help="As for fbn-edge. The peer runs on the CPU.")
@click.option("--photos", type=PATH, help="A folder of camera photos, in place of drawn ones.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="Run only this part. May be repeated.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=3, help="For each contender in a race.")
@click.option("--frames", type=click.IntRange(1000), default=100_000, help="For the memory test.")
@click.option("--out", type=results_file, metavar="FILE", help="Also write the figures here, as JSON.")
def field(
    model: Path, backend: str, photos: Path | None, only: tuple[str, ...], seconds: float, frames: int, out: Path | None
) -> None:
    """Measure `serve`, `watch`, `pack` and `import`, on loopback."""
    from fbn_benchmarks.field import serving, sharing, uploads, watching
    from fbn_benchmarks.latency.photos import originals

    pictures, results = originals(photos), {}
    for part in only or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            device = Device(model, Path(folder, "gallery.db"), backend)
            results[part] = {
                "serve": lambda device: serving.throughput(device, pictures, seconds),
                "uploads": uploads.peak_memory,
                "watch": lambda device: watching.speed(device, pictures, seconds),
                "enrol": lambda device: watching.time_to_recognise(device, pictures[0]),
                "memory": lambda device: watching.memory(device, frames),
                "pack": lambda device: sharing.pack_and_import(device, pictures),
            }[part](device)
        for name, value in results[part].items():
            echo(f"{part:7} {value:10.4g}  {name}")
    if out:
        write_json(out, results)
