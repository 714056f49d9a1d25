"""Latency results as a Markdown table and a plot, and the machine that gave them."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from fbn_benchmarks.latency.jetson import Jetson
from fbn_benchmarks.latency.race import Result, Timing

LIBRARIES = re.compile(r"fbn|numpy|pillow|torch|timm|onnxruntime.*|opencv.*|tensorrt([-_]rtx)?|e2cnn|openvino|av")


def describe_machine(jetson: Jetson | None) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cards = (path.read_text() for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")))
    installed = {str(package.name).lower(): package.version for package in metadata.distributions()}
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": os.cpu_count(),
        "gpus": re.findall(r"Model:\s*(.+)", "\n".join(cards)),
        "jetson": jetson and asdict(jetson),
        "python": platform.python_version(),
        "libraries": {name: installed[name] for name in sorted(installed) if LIBRARIES.fullmatch(name)},
    }


def caption(setting: dict[str, Any]) -> str:
    """One line on what was timed, and where."""
    hardware = [f"{setting['cpu']} ({setting['cores']} cores)", *setting["gpus"]]
    if board := setting["jetson"]:
        clocks = {True: "locked", False: "not locked", None: "unknown"}[board["clocks_locked"]]
        hardware.append(f"{board['board']}, power mode {board['power_mode'] or 'unknown'}, clocks {clocks}")
    return f"{setting['model']}, {setting['photos']} photos, on {', '.join(hardware)}."


def table(results: Sequence[Result]) -> str:
    """A line for each contender, then the rows that did not run. Columns that would be empty are left out."""
    lines = [
        {"Work": "" if index else result.work, **_cells(timing, result.timings[0])}
        for result in results
        for index, timing in enumerate(result.timings)
    ]
    columns = [name for name in (lines[0] if lines else ()) if any(line[name] for line in lines)]
    widths = [max(len(name), *(len(line[name]) for line in lines)) for name in columns]
    grid = [columns, ["-" * width for width in widths], *([line[name] for name in columns] for line in lines)]
    text = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in grid] if lines else []
    skipped = [f"- {result.work}: not run. {result.not_run}" for result in results if result.not_run]
    return "\n\n".join("\n".join(part) for part in (text, skipped) if part)


def _cells(timing: Timing, ours: Timing) -> dict[str, str]:
    draw, target, memory = timing.draw, timing.target, _number(timing.memory_bytes and timing.memory_bytes / 1e6)
    if timing is not ours and timing.memory_bytes and ours.memory_bytes:
        memory += f" ({timing.memory_bytes / ours.memory_bytes:.1f}×)"
    agreement = "agree" if timing.agrees else f"DIFFER by {timing.difference:.2g}"
    return {
        "Contender": timing.name,
        "Median ms": _number(timing.median_ms),
        "p99 ms": _number(timing.p99_ms),
        "Runs": str(timing.runs),
        "Images/s": _number(timing.images_per_second),
        "MB": memory,
        "mJ/image": _number(draw.millijoules_per_image if draw else None),
        "°C": _number(draw.celsius if draw else None),
        "Speed-up": "" if timing is ours else f"{timing.speed_up:.2f}×",
        "Target": f"{target:.2g}×, {'met' if timing.speed_up >= target else 'missed'}" if target else "",
        "Answers": "" if timing.difference is None else agreement,
        "Stages, ms": ", ".join(f"{name} {_number(ms)}" for name, ms in timing.stages_ms.items()),
    }


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def write_plot(path: Path, results: Sequence[Result]) -> None:
    """A panel for each row that ran: bars to the median, and whiskers to p99."""
    from matplotlib.figure import Figure

    from fbn_runtime.evaluation.plots import save

    results = [result for result in results if result.timings]
    heights = [len(result.timings) + 1.5 for result in results]
    figure = Figure(figsize=(9, 0.27 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        names = [timing.name for timing in result.timings]
        medians = [timing.median_ms for timing in result.timings]
        tails = [[0.0] * len(names), [timing.p99_ms - timing.median_ms for timing in result.timings]]
        colours = ["tab:blue"] + ["silver"] * (len(names) - 1)
        bars = panel.barh(names, medians, xerr=tails, color=colours, ecolor="grey")
        panel.bar_label(bars, [f"{_number(median)} ms" for median in medians], padding=4)
        panel.set_title(result.work, loc="left", fontsize="medium")
        panel.invert_yaxis()
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Median time, with a line to p99. Shorter is better.", fontsize="medium")
    save(figure, path)
