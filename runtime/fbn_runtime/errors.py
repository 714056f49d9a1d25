"""Failures that the user can mend. Their messages say what arrived, what was expected and what to do."""

from pathlib import Path


class FbnError(Exception):
    """Bad input or a missing part. Commands print it as one line and exit 1."""


class ImageError(FbnError):
    """One image cannot be read. Work on many images reports it and goes on."""


def check_version(path: Path, kind: str, found: int, supported: int) -> None:
    """Refuse a file that a later release wrote."""
    if found > supported:
        raise FbnError(
            f"{path} is a {kind} of format {found}, and this fbn reads up to format {supported}. Upgrade fbn."
        )
