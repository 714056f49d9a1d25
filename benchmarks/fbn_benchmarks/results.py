"""Where every benchmark leaves its figures, and how it prints them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from fbn_runtime.errors import FbnError
from fbn_runtime.outputs import RESULTS, check_output, write_output


def results_file(text: str) -> Path:
    """The `type` of an --out, which refuses a file of another kind before the long run."""
    try:
        check_output(Path(text), RESULTS)
    except FbnError as error:
        raise click.ClickException(str(error)) from error
    return Path(text)


def write_json(path: Path, results: Mapping[str, Any] | list[dict[str, Any]]) -> None:
    with write_output(path, RESULTS) as file:
        file.write(json.dumps(results, indent=1, ensure_ascii=False).encode() + b"\n")


def table(title: str, rows: Mapping[str, Mapping[str, Any]], columns: Sequence[str]) -> str:
    """A line for each of `rows`: its name, and its value for each of `columns`. Floats get two decimals."""
    lines = [[title, *columns]]
    for name, row in rows.items():
        lines.append([name, *(format(row[key], ".2f" if isinstance(row[key], float) else "") for key in columns)])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
