"""Searching a folder for the user's files, at any depth."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from dab_mm.outputs import DRAFT_PREFIX, RECORD, Outputs

HIDDEN, OURS = "hidden", "written by dab-mm"


class FileSearch:
    """Follows links to folders, and visits each folder once.

    It leaves out hidden files, our own outputs, and files for which `cause_to_skip` gives a cause.
    """

    def __init__(
        self, top: Path, cause_to_skip: Callable[[Path], str | None] = lambda file: None
    ) -> None:
        self.skipped: dict[Path, str] = {}
        self._top, self._callers_cause = top, cause_to_skip
        self._outputs_in = cache(Outputs)
        self._records_above = cache(self._find_records)

    def files(self) -> Iterator[Path]:
        folders, seen = deque([self._top]), set(self._top.parents)
        while folders:
            folder = folders.popleft()
            if (real_folder := folder.resolve()) in seen:
                self.skipped[folder] = "linked twice or in a loop"
                continue
            seen.add(real_folder)
            for entry in self._entries_of(folder):
                path = folder / entry.name
                if cause := self._cause_to_skip(entry, path, real_folder):
                    self.skipped[path] = cause
                elif not path.is_dir():
                    yield path
                elif entry.is_symlink():  # last, so that a folder is found under its own name
                    folders.append(path)
                else:
                    folders.appendleft(path)

    def _entries_of(self, folder: Path) -> list[os.DirEntry]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            self.skipped[folder] = "unreadable"
            return []
        return [entry for entry in entries if not entry.name.startswith((RECORD, DRAFT_PREFIX))]

    def _cause_to_skip(self, entry: os.DirEntry, path: Path, real_folder: Path) -> str | None:
        if entry.name.startswith("."):
            return HIDDEN
        try:
            if entry.is_dir():
                return None
            name = entry.name
            if entry.is_symlink():
                target = path.resolve()
                real_folder, name = target.parent, target.name
            return OURS if self._is_ours(real_folder, name) else self._callers_cause(path)
        except Exception:  # no one file ends the search
            return "unreadable"

    def _is_ours(self, folder: Path, name: str) -> bool:
        return any(
            outputs.is_output((folder / name).relative_to(outputs.folder).as_posix())
            for outputs in self._records_above(folder)
        )

    def _find_records(self, folder: Path) -> list[Outputs]:
        """Whoever names a folder inside an output folder means the files there."""
        within = (above for above in (folder, *folder.parents) if above not in self._top.parents)
        return [self._outputs_in(above) for above in within if os.path.lexists(above / RECORD)]
