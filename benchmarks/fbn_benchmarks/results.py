"""Where every benchmark leaves its figures."""

import json
from collections.abc import Mapping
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
