"""Class names: their one spelling and their one order."""

import re
import unicodedata

from fbn_runtime.console import one_line
from fbn_runtime.errors import FbnError

# A gallery keeps the examples that must get no label under this name. No class can have it: it has a control character.
NOT_THIS = "\x15not this"
_BLANK_LETTERS = "\u115f\u1160\u3164\uffa0\u2800"  # Hangul's fillers, and Braille's empty cell


def class_name(text: str) -> str:
    """The `spelling` of a name that a class may be given."""
    if not is_visible(name := spelling(text)) or len(name.splitlines()) > 1:
        raise FbnError(f"{text!a} cannot name a class; expected one line, with a character that can be seen.")
    return name


def is_visible(text: str) -> bool:
    unseen = ("Z", "M", "Cc", "Cf")  # spaces, marks that need a letter, and controls
    return not all(unicodedata.category(each).startswith(unseen) or each in _BLANK_LETTERS for each in text)


def spelling(text: str) -> str:
    """The name as it is stored: composed Unicode (NFC), with no space around it. A stored one may be invisible."""
    if not isinstance(text, str):
        raise FbnError(f"A class name is text, but {text!r} is of type {type(text).__name__}.")
    name = unicodedata.normalize("NFC", text).strip()
    if not name or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise FbnError(f"{text!r} cannot name a class; expected some Unicode text with no control characters.")
    return name


def class_or_not_this(text: str) -> str:
    """For looking up what is stored."""
    return text if text == NOT_THIS else spelling(text)


def as_label(name: str) -> str | None:
    """For JSON, where null stands for no class."""
    return None if name == NOT_THIS else name


def shown(name: str) -> str:
    """For people."""
    return '"Not this"' if name == NOT_THIS else one_line(name) if is_visible(name) else ascii(name)[1:-1]


def quoted(name: str) -> str:
    """For the middle of a message."""
    return shown(name) if name == NOT_THIS else repr(name)


def natural_order(name: str) -> str:
    """A sort key that gives 1, 2, 10, apple, Zebra on every system and in every locale."""
    folded = unicodedata.normalize("NFC", name).casefold()
    # A number sorts by its length first. One string is much smaller than a tuple of parts.
    return re.sub(r"0*([0-9]+)", lambda number: f"0{len(number[1]):03}{number[1]}", folded) + "\0" + name
