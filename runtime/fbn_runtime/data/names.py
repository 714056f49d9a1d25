"""Class names: their one spelling and their one order."""

import re
import unicodedata

from fbn_runtime.errors import FbnError

# A gallery keeps the examples that must get no label under this name. No class can have it: it has a control character.
NOT_THIS = "\x15not this"


def class_name(text: str) -> str:
    """The name as it is stored: composed Unicode (NFC), with no space around it."""
    if not isinstance(text, str):
        raise FbnError(f"A class name is text, but {text!r} is of type {type(text).__name__}.")
    name = unicodedata.normalize("NFC", text).strip()
    if not name or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise FbnError(f"{text!r} cannot name a class; expected some Unicode text with no control characters.")
    return name


def class_or_not_this(text: str) -> str:
    return text if text == NOT_THIS else class_name(text)


def as_label(name: str) -> str | None:
    """For JSON, where null stands for no class."""
    return None if name == NOT_THIS else name


def shown(name: str) -> str:
    """For people."""
    return '"Not this"' if name == NOT_THIS else name


def quoted(name: str) -> str:
    """For the middle of a message."""
    return shown(name) if name == NOT_THIS else repr(name)


def natural_order(name: str) -> str:
    """A sort key that gives 1, 2, 10, apple, Zebra on every system and in every locale."""
    folded = unicodedata.normalize("NFC", name).casefold()
    # A number sorts by its length first. One string is much smaller than a tuple of parts.
    return re.sub(r"0*([0-9]+)", lambda number: f"0{len(number[1]):03}{number[1]}", folded) + "\0" + name
