"""What every command shares: one-line errors, notices and progress on standard error."""

import logging
import re
import sys
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

import click

from fbn_runtime.errors import FbnError
from fbn_runtime.remedies import extra

T = TypeVar("T")

# Each extra, and the import names of the optional dependencies that it installs.
EXTRAS = {
    "bench": ["sklearn"],
    "cpu": ["onnxruntime"],
    "engine": ["cuda", "onnx"],
    "plot": ["matplotlib"],
    "score": ["faster_coco_eval"],
    "serve": ["fastapi", "ifaddr", "pydantic", "python_multipart", "segno", "starlette", "uvicorn"],
    "train": ["onnxscript", "safetensors", "timm", "tomli", "torch", "torchvision"],
    "video": ["av", "cv2"],
}


class Progress(Protocol):
    """Wraps a loop to show how far it is. The library takes one of these and never prints."""

    def __call__(self, items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]: ...


def quietly(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    return items


def progress_bar(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, desc=what, total=total, leave=False)


def one_line(text: object) -> str:
    """A name or a path, with escapes for what would end its field or its line, reverse it, or drive a terminal."""
    breaking = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(breaking, lambda match: ascii(match[0])[1:-1], str(text))


def echo(line: str, *, err: bool = False) -> None:
    """Print a line without breaking a progress bar. A file name that is not Unicode is escaped."""
    line = line.encode(errors="backslashreplace").decode()
    if not (sys.stderr.isatty() and (err or sys.stdout.isatty())):
        return click.echo(line, err=err)
    from tqdm import tqdm

    with tqdm.external_write_mode():
        click.echo(line, err=err)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        echo(one_line(self.format(record)), err=True)


_NOTICES = _Notices()


class Command(click.Command):
    """Prints the `fbn` logger's notices, and turns failures that the user can mend into one line."""

    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("fbn")
        logger.setLevel(logging.INFO)
        logger.addHandler(_NOTICES)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except FbnError as error:
            raise click.ClickException(one_line(" ".join(str(error).splitlines()))) from error
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            raise click.ClickException(one_line(message)) from error
        except ModuleNotFoundError as error:
            package = (error.name or "").partition(".")[0]
            if not (name := next((name for name in EXTRAS if package in EXTRAS[name]), None)):
                raise
            raise click.ClickException(f"This needs {package}. In the fbn checkout, run: {extra(name)}") from error


class Group(click.Group):
    command_class = Command


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
