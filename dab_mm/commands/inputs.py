"""Finding the pictures and videos that a command was given."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dab_mm.commands.outcome import skipped_line
from dab_mm.data.images import natural_order
from dab_mm.data.media import kind_of
from dab_mm.errors import InputError
from dab_mm.outputs import DRAFT_PREFIX, RECORD, Outputs


class Inputs(NamedTuple):
    root: Path  # the folder that holds them all
    files: list[Path]  # relative to it
    skipped: list[str]  # for each file or folder that was left out, why


def find_inputs(given: Sequence[Path]) -> Inputs:
    """A file that is given by name is always an input. Folders are searched at any depth."""
    paths = list(map(_absolute, given))
    files: list[Path] = []
    skipped: dict[Path, str] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if path.is_dir():
            search = _Search(path)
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


class _Search:
    """Follows links to folders, and visits each folder once."""

    def __init__(self, top: Path) -> None:
        self.skipped: dict[Path, str] = {}
        self._top = top
        self._outputs_in = cache(Outputs)

    def files(self) -> Iterator[Path]:
        folders, seen = deque([self._top]), set(self._top.parents)
        while folders:
            folder = folders.popleft()
            if folder.resolve() in seen:
                self.skipped[folder] = "linked twice or in a loop"
                continue
            seen.add(folder.resolve())
            for path in self._entries_of(folder):
                if cause := self._cause_to_skip(path):
                    self.skipped[path] = cause
                elif not path.is_dir():
                    yield path
                elif path.is_symlink():  # last, so that a folder is found under its own name
                    folders.append(path)
                else:
                    folders.appendleft(path)

    def _entries_of(self, folder: Path) -> list[Path]:
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            self.skipped[folder] = "unreadable"
            return []
        return [path for path in paths if not path.name.startswith((RECORD, DRAFT_PREFIX))]

    def _cause_to_skip(self, path: Path) -> str | None:
        if path.name.startswith("."):
            return "hidden"
        try:
            if path.is_dir():
                return None
            if self._is_ours(path.resolve()):
                return "written by dab-mm"
            return None if kind_of(path) else "neither picture nor video"
        except Exception:  # no one file ends the search
            return "unreadable"

    def _is_ours(self, file: Path) -> bool:
        """Whoever names a folder inside an output folder means the files there."""
        folders = (folder for folder in file.parents if folder not in self._top.parents)
        return any(self._outputs_in(f).is_output(file.relative_to(f).as_posix()) for f in folders)
