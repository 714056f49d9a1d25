"""`fbn-export`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from fbn_runtime.console import Command, count, echo, progress_bar
from fbn_runtime.errors import FbnError
from fbn_runtime.outputs import BUNDLE, ENGINE, check_output, write_output

if TYPE_CHECKING:
    from fbn_export.bundling import Export
    from fbn_runtime.bundle import Bundle

FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(cls=Command)
@click.argument("source", default="model.safetensors")
@click.option(
    "--to",
    "target",
    type=click.Choice(["onnx", "trt"]),
    default="onnx",
    show_default=True,
    help="onnx writes the bundle; trt also builds a TensorRT engine for this GPU.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    help="[default: FP32, which a GPU runs in FP16, and a CPU a transformer in INT8]",
)
@click.option(
    "--lowering",
    type=click.Choice(["auto", "plugin", "folded"]),
    default="auto",
    show_default=True,
    help="Run filter banks through the TensorRT plugin, or fold them into plain convolutions.",
)
@click.option(
    "--base",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Class folders: the base classes, and real images to check and calibrate on.",
)
@click.option(
    "--strangers",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Ordinary photos of other things, from which the model learns to say unknown. A ready model needs none.",
)
@click.option("--size", type=click.IntRange(min=1), metavar="PIXELS", help="[default: the network's own]")
@click.option("--out", type=FILE, default="model.fbn", show_default=True, help="The bundle to write.")
@click.option("--engine", type=FILE, help="Also copy the TensorRT engine to this file.")
def main(
    source: str,
    target: str,
    precision: str | None,
    lowering: str,
    base: Path | None,
    strangers: Path | None,
    size: int | None,
    out: Path,
    engine: Path | None,
) -> None:
    """Make the bundle that fbn-edge runs, and check it against its source.

    SOURCE is a ready model (fast or accurate), a checkpoint (by default model.safetensors), a bundle, or timm:NAME for
    any pretrained network.
    """
    from fbn_export.bundling import make_bundle
    from fbn_export.sources import resolve

    source = resolve(source)
    # An engine is converted to FP16 as it is built, so its bundle stays FP32 and also serves a CPU.
    graph_precision = None if (target, precision) == ("trt", "fp16") else precision
    _check_options(source, target, graph_precision, lowering, out, engine)
    folded = (target, lowering) == ("onnx", "folded")
    export = make_bundle(source, graph_precision, base, size, folded, progress_bar, strangers)
    if export.parity is None and _same(Path(source), out):
        echo(f"{out} needs no change.")
    else:
        export.bundle.save(out)
        _describe(export, out)
    if target == "trt":
        _build(export.bundle, precision, lowering, out, engine)


def _check_options(
    source: str, target: str, precision: str | None, lowering: str, out: Path, engine: Path | None
) -> None:
    from fbn_export.sources import TIMM, is_bundle
    from fbn_runtime.bundle import Bundle

    if target != "trt" and (engine or lowering == "plugin"):
        raise click.UsageError(f"{'--engine' if engine else '--lowering plugin'} needs --to trt.")
    if (precision, lowering) == ("int8", "plugin"):
        raise click.UsageError("The plugin has no INT8 kernel. Leave out --lowering, and the banks are folded.")
    if lowering == "plugin" and source.startswith(TIMM):
        raise click.UsageError("A timm network has no filter banks for the plugin to run. Leave out --lowering.")
    if engine and (_same(engine, out) or _same(engine, Path(source))):
        raise click.UsageError(f"--engine {engine} would overwrite the model. Name another file.")
    if _same(Path(source), out):
        is_default = click.get_current_context().get_parameter_source("out") is ParameterSource.DEFAULT
        if not is_bundle(source):
            raise click.UsageError(f"--out {out} would overwrite the checkpoint. Name another file.")
        if is_default and precision in ("fp16", "int8") and Bundle.load(out).precision == "fp32":
            raise click.UsageError(
                f"{precision.upper()} cannot be undone, and would replace {out}. Name the new bundle with --out."
            )
    check_output(out, BUNDLE)
    if engine:
        check_output(engine, ENGINE)


def _same(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve()


def _describe(export: "Export", out: Path) -> None:
    bundle, parity, cost = export.bundle, export.parity, export.cost
    if parity:
        echo(
            f"Largest difference from {parity.reference}: {parity.error:.2g} (limit {parity.limit:g}), "
            f"on {parity.images}."
        )
    if cost:
        echo(
            f"INT8 in {cost.layers - cost.in_float} of {cost.layers} layers. Five-shot accuracy: "
            f"{cost.before:.1f}% in FP32, {cost.after:.1f}% in INT8, on {cost.images} images of "
            f"{cost.classes} classes that calibration did not see."
        )
    classes = count(len(bundle.base_classes), "base class") if bundle.base_classes else "no base classes"
    kind = "a detector, " if bundle.region_graph else ""
    echo(
        f"Wrote {out}: {kind}{bundle.precision.upper()}, {bundle.preprocessing.size} px, {bundle.width} features, "
        f"{classes}, {out.stat().st_size / 1e6:.1f} MB."
    )
    if not (bundle.reference or bundle.region_graph):
        echo("It does not know how unrelated photos score, so it leans to unknown. --strangers DIR mends that.")


def _build(bundle: "Bundle", precision: str | None, lowering: str, out: Path, copy: Path | None) -> None:
    from fbn_runtime.gpu.engines import build_engine

    try:
        engine = build_engine(bundle, precision, lowering)
    except FbnError as error:
        raise FbnError(f"{error} There is no engine, but {out} is whole and runs on ONNX Runtime.") from error
    layers = count(engine.plugin_layers, "plugin layer") if engine.plugin_layers else "no plugin"
    summary = f"TensorRT engine: {engine.precision.upper()}, {layers}, {len(engine.plan) / 1e6:.1f} MB"
    if engine.seconds is None:
        echo(f"{summary}; built, not run. {engine.not_run}")
    else:
        echo(
            f"{summary}, {1e3 * engine.seconds:.2f} ms an image. Largest difference on the probes: {engine.error:.2g}."
        )
    if copy:
        with write_output(copy, ENGINE) as file:
            file.write(engine.plan)
        limit = " It needs fbn's plugin; for trtexec or DeepStream, add --lowering folded."
        echo(f"Wrote {copy}.{limit if engine.plugin_layers else ''}")
