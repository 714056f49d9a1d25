"""Options that several `fbn-edge` commands share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from fbn_runtime.backends import CHOICES
from fbn_runtime.bundle import Bundle
from fbn_runtime.console import Command, echo, progress_bar
from fbn_runtime.data.boxes import Box
from fbn_runtime.gallery import Gallery
from fbn_runtime.head.open_set import CAUTIOUS_KEEP, DETECTOR_KEEP, KEEP
from fbn_runtime.recognizer import Recognizer

PATH = click.Path(path_type=Path, readable=False)


@dataclass(frozen=True)
class Device:
    """The model, gallery and backend that the user chose."""

    model: Path
    gallery: Path
    backend: str

    def open_recognizer(self, keep: float | None = None, crop: Box | None = None) -> Recognizer:
        return Recognizer(self.model, self.gallery, self.backend, keep=keep, crop=crop, progress=progress_bar)

    def note_absent_gallery(self) -> None:
        """A mistyped name or an emptied file would otherwise only show as many "unknown" answers."""
        is_empty = self.gallery.is_file() and not self.gallery.stat().st_size
        if is_empty or (not self.gallery.exists() and self.gallery != Path("gallery.db")):
            echo(f"Nothing is enrolled in {self.gallery}: it {'is empty' if is_empty else 'does not exist'}.", err=True)

    def open_gallery(self) -> Gallery:
        return Gallery(self.gallery, Bundle.load(self.model).base_classes)


def device_command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that takes --model, --gallery and --backend, and gets them as a `Device`."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(model: Path, gallery: Path, backend: str, **options: Any) -> None:
            function(Device(model, gallery, backend), **options)

        command = click.command(name, cls=Command)(run)
        for option, kind, default, text in (
            ("model", PATH, "model.fbn", "The bundle."),
            ("gallery", PATH, "gallery.db", "The file of enrolled classes."),
            ("backend", click.Choice(CHOICES), "auto", "auto is the fastest that works."),
        ):
            command.params.append(
                click.Option(
                    [f"--{option}"],
                    type=kind,
                    default=default,
                    envvar=f"FBN_{option.upper()}",
                    help=text,
                    show_default=True,
                    show_envvar=True,
                )
            )
        return command

    return decorate


def parse_region(_context: click.Context, _option: click.Parameter, text: str | None) -> Box | None:
    if text is None:
        return None
    edges = [edge.strip() for edge in text.split(",")]
    if len(edges) == 4 and all(edge.isdecimal() for edge in edges):
        crop = Box(*map(int, edges))
        if crop.left < crop.right and crop.top < crop.bottom:
            return crop
    raise click.BadParameter(f"{text!r} is no region; expected LEFT,TOP,RIGHT,BOTTOM in pixels, as in 0,0,1920,1020.")


def parse_boxes(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[Box]:
    try:
        return list(map(Box.parse, texts))
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


crop_option = click.option(
    "--crop",
    metavar="LEFT,TOP,RIGHT,BOTTOM",
    callback=parse_region,
    envvar="FBN_CROP",
    show_envvar=True,
    help="Use only this region of each photo, in pixels.",
)
keep_option = click.option(
    "--keep",
    type=click.FloatRange(0, 1, min_open=True),
    help="The share of known objects that get a label. Less rejects more strangers; 1 labels all but blank frames. "
    f"A detector reports boxes from a confidence of 1 − this.  "
    f"[default: {KEEP}; {CAUTIOUS_KEEP} with base classes but no --strangers; {DETECTOR_KEEP} for a detector]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
