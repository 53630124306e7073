"""Finding the pictures and videos that a command was given."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dab_mm.commands.outcome import skipped_line
from dab_mm.data import urls
from dab_mm.data.file_search import FileSearch
from dab_mm.data.images import natural_order
from dab_mm.data.media import kind_of
from dab_mm.errors import InputError

OTHER_KIND = "neither picture nor video"


class Inputs(NamedTuple):
    root: Path  # the folder that holds them all
    files: list[Path]  # relative to it
    skipped: list[str]  # for each file or folder that was left out, why


def find_inputs(given: Sequence[Path]) -> Inputs:
    """A file that is given by name is always an input. Folders are searched at any depth."""
    for source in map(Path.as_posix, given):
        if urls.scheme_of(source):
            raise InputError(f"{urls.without_secrets(source)}: only dab-mm track reads streams")
    paths = list(map(_absolute, given))
    files: list[Path] = []
    skipped: dict[Path, str] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if path.is_dir():
            search = FileSearch(path, _cause_to_skip)
            found = sorted(search.files(), key=natural_order)
            files += found
            skipped |= search.skipped if found or search.skipped else {path: "empty folder"}
        else:
            files.append(path)
    unique = dict.fromkeys(files)
    causes = [cause for path, cause in skipped.items() if path not in unique]
    if not files:
        names = ", ".join(map(str, paths))
        raise InputError(f"{names}: holds no images or videos{skipped_line(causes)}")
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    return Inputs(root, [file.relative_to(root) for file in unique], causes)


def _absolute(path: Path) -> Path:
    """A file keeps its own name, even if it is a link."""
    if path.is_file():
        return path.parent.resolve() / path.name
    return Path(os.path.realpath(path))


def _cause_to_skip(file: Path) -> str | None:
    return None if kind_of(file) else OTHER_KIND
