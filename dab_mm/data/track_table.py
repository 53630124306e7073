"""Tracks as a CSV file for spreadsheets."""

import csv
import re
from collections.abc import Sequence
from typing import IO

import numpy as np

from dab_mm.data.mot_file import DECIMALS

COLUMNS = ("frame", "seconds", "id", "class", "score", "left", "top", "width", "height")
# In some languages, a spreadsheet starts a new cell after a semicolon or a tab, despite quotes.
_FORMULA_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class TrackTable:
    def __init__(self, file: IO[str]) -> None:
        file.write("\N{BYTE ORDER MARK}")  # without it, Excel doesn't read the file as UTF-8
        self._writer = csv.writer(file)
        self._writer.writerow(COLUMNS)

    def add(self, rows: np.ndarray, seconds: float, names: Sequence[str]) -> None:
        """One frame's MOTChallenge `rows`, and the name of each one's class."""
        for row, name in zip(rows, names, strict=True):
            time, *numbers = (f"{x:.{DECIMALS}f}" for x in (seconds, row["score"], *row["box"]))
            self._writer.writerow([row["frame"], time, row["id"], as_text(name), *numbers])


def as_text(cell: str) -> str:
    """With an apostrophe in front of whatever a spreadsheet would compute."""
    return _FORMULA_START.sub("'", cell)
