"""A font for a name in any script, from those on the machine. Pillow's own has little more than ASCII."""

import logging
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from PIL import ImageFont

from fbn_runtime.data.names import is_visible

# For machines with no fontconfig. Pillow looks for these in the system's folders.
FILES = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf")


@lru_cache(1024)
def font_for(text: str) -> tuple[ImageFont.FreeTypeFont, str]:
    """The first font that has all of the text, and the text. What no font has is written as its code."""
    tried = []
    for font in _candidates(text):
        if not (missing := _missing(font, text)):
            return font, text
        tried.append((font, missing))
    font, missing = min(tried, key=lambda each: len(each[1]))
    logging.getLogger("fbn").warning(
        "No font here can draw %s. Install one, as with: sudo apt install fonts-noto-core fonts-noto-cjk", text
    )
    return font, "".join(ascii(letter)[1:-1] if letter in missing else letter for letter in text)


def _candidates(text: str) -> Iterator[ImageFont.FreeTypeFont]:
    if isinstance(own := ImageFont.load_default(16), ImageFont.FreeTypeFont):
        yield own
    letters = " ".join(f"{ord(letter):x}" for letter in set(text) if is_visible(letter))
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = ["fc-match", "--format=%{index} %{file}", f"sans-serif:scalable=true:charset={letters}"]
        index, file = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split(" ", 1)
        yield ImageFont.truetype(file, 16, int(index))
    for file in FILES:
        with suppress(OSError):
            yield ImageFont.truetype(file, 16)


def _missing(font: ImageFont.FreeTypeFont, text: str) -> set[str]:
    """A font draws all that it lacks alike, as it does U+FFFF, which is no character."""
    lacking = bytes(font.getmask("\uffff"))
    return {
        letter
        for letter in text
        if not letter.isascii() and is_visible(letter) and bytes(font.getmask(letter)) == lacking
    }
