"""Text in any script, from the installed fonts. OpenCV's own letters are only sure for ASCII."""

import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, features


def class_caption(name: str, label: int) -> str:
    """The name of a class if it can be drawn, or else its number."""
    if name.isascii():
        return name
    name = unicodedata.normalize("NFC", name)
    right_to_left = any(unicodedata.bidirectional(letter) in ("R", "AL") for letter in name)
    can_lay_out = not right_to_left or features.check("raqm")
    return name if can_lay_out and all(map(_fonts_with, name)) else f"#{label}"


def font_with(text: str) -> str | None:
    """The file of a font that has all its letters."""
    return next((file for file in _fonts_with(text[0]) if _reach(file, text) == len(text)), None)


@lru_cache(maxsize=1024)
def lettering(text: str, size: int) -> np.ndarray:
    """The ink [H, W] of a line of `text`, from 0 to 255. `size` is the font's, in pixels."""
    runs = [(ImageFont.truetype(file, size), run) for file, run in _runs(text)]
    boxes = np.array([font.getbbox(run, anchor="ls") for font, run in runs], int)
    top, bottom = boxes[:, 1].min(), boxes[:, 3].max()
    ink = Image.new("L", (boxes[:, 2].sum(), bottom - top))
    left = 0
    for (font, run), width in zip(runs, boxes[:, 2], strict=True):
        ImageDraw.Draw(ink).text((left, -top), run, 255, font, anchor="ls")
        left += width
    return np.asarray(ink)


def _runs(text: str) -> list[tuple[str, str]]:
    """`text` in the fewest pieces that one font each can draw, with that font's file."""
    runs = []
    while text:
        reach = {file: _reach(file, text) for file in _fonts_with(text[0])}
        file = max(reach, key=reach.__getitem__)
        runs.append((file, text[: reach[file]]))
        text = text[reach[file] :]
    return runs


def _reach(file: str, text: str) -> int:
    return len(list(takewhile(_fonts()[file].__contains__, map(ord, text))))


@cache
def _fonts_with(letter: str) -> list[str]:
    return [file for file, codes in _fonts().items() if ord(letter) in codes]


@cache
def _fonts() -> dict[str, frozenset[int]]:
    """The code points in each font file, plain styles first."""
    from matplotlib import font_manager, ft2font, get_data_path  # slow, and seldom needed

    bundled = str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    plain: dict[str, frozenset[int]] = {}
    styled: dict[str, frozenset[int]] = {}
    for file in [bundled, *sorted(font_manager.findSystemFonts())]:
        with suppress(OSError, RuntimeError):  # a damaged font
            font = ft2font.FT2Font(file)
            # A font of last resort has the same sign for a whole script.
            if font.scalable and "LastResort" not in font.postscript_name:
                group = plain if font.style_name in ("Regular", "Book") else styled
                group[file] = frozenset(font.get_charmap())
    return plain | styled
