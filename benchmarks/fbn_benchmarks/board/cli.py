"""`fbn-bench board`."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from fbn_runtime.cli.options import PATH
from fbn_runtime.console import Command
from fbn_runtime.outputs import BOARD_REPORT, write_output

STEP_SECONDS = 1800  # an engine can take many minutes to build on a small board
LOG_LINES = 60


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--model", type=PATH, default="model.fbn", envvar="FBN_MODEL", show_envvar=True, help="The bundle.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=3.0, help="How long to time each row.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default="board.md", help="The report.")
def board(model: Path, seconds: float, out: Path) -> None:
    """Check and time every backend on this device, into one report to send to fbn's developers.

    It holds no photos or class names. Your gallery and cached engines are not touched.
    """
    from fbn_benchmarks.board.steps import STEPS

    if out.suffix != ".md":
        raise click.BadParameter(f"{out} must end in .md, as the report is Markdown.", param_hint="--out")
    report = "# fbn board report\n"
    for title in STEPS:
        report += f"\n## {title}\n\n"
        _write(out, f"{report}The report was cut short in this step.\n")  # in case the board itself goes down
        click.echo(f"## {title}\n")
        click.echo(section := _run_step(title, model.absolute(), seconds))
        report += section
    _write(out, report)
    click.echo(f"The report is in {out}.")


def _write(path: Path, text: str) -> None:
    with write_output(path, BOARD_REPORT) as file:
        file.write(text.encode())


def _run_step(title: str, model: Path, seconds: float) -> str:
    """All that a step said and how it ended. It has a process, a cache and a gallery of its own, so it may crash."""
    with tempfile.TemporaryDirectory(prefix="fbn-") as folder:
        command = [sys.executable, "-uXfaulthandler", "-Xutf8", "-m", "fbn_benchmarks.board.steps"]
        command += [title, str(model), folder, str(seconds)]
        try:
            done = subprocess.run(
                command, capture_output=True, timeout=STEP_SECONDS, env=os.environ | {"FBN_CACHE": folder}
            )
            stdout, stderr, ending = done.stdout, done.stderr, _ending(done.returncode)
        except subprocess.TimeoutExpired as late:
            stdout, stderr, ending = late.stdout or b"", late.stderr or b"", f"**TIMED OUT** after {STEP_SECONDS} s."
    log = stderr.decode(errors="replace").splitlines()[-LOG_LINES:]
    parts = stdout.decode(errors="replace").strip("\n"), ending, "\n".join(f"    {line}" for line in log)
    text = "\n\n".join(filter(None, parts)).replace(str(model), "MODEL")
    return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}") + "\n"


def _ending(status: int) -> str:
    if status < 0:
        return f"**CRASHED**: {signal.strsignal(-status)}."
    return f"**FAILED** with exit status {status}." if status else ""
