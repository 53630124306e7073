"""A data set's files, each named by its path from the set's folder."""

import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from logging import WARNING
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from dab_mm.data.file_search import HIDDEN, OURS, FileSearch
from dab_mm.data.image_formats import format_by_name
from dab_mm.data.names import match_files, match_labels
from dab_mm.data.reading import log_once
from dab_mm.errors import InputError, some_of

T = TypeVar("T")

_TRAINERS_FOLDERS = ("work_dirs/", "runs/")  # MMDetection's and Ultralytics'
_FAULTS_SHOWN = 10


class Files:
    """The files below `root`, or else below the given `folders`, which may lie outside it."""

    def __init__(self, root: Path, folders: Iterable[Path] | None = None) -> None:
        self.root = root
        self.images: list[str] = []
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        self._pairs: dict[str, dict[str, str]] = {}
        found = {self.name_of(path): path for top in folders or [root] for path in _search(top)}
        for name, path in sorted(found.items()):
            if folders or not name.startswith(_TRAINERS_FOLDERS):
                kind = self.images if format_by_name(path) else self._by_suffix[path.suffix.lower()]
                kind.append(name)

    def name_of(self, path: Path) -> str:
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    def ending_in(self, *suffixes: str) -> list[str]:
        return [name for suffix in suffixes for name in self._by_suffix[suffix]]

    def pairs(self, suffix: str) -> dict[str, str]:
        """From each file with this suffix to the image that it is named after, if there is one."""
        if suffix not in self._pairs:
            self._pairs[suffix] = match_labels(self.ending_in(suffix), self.images)
        return self._pairs[suffix]

    def read_each(self, read: Callable[[Path], T], names: Collection[str]) -> dict[str, T]:
        """What `read` makes of each file. The faults of all of them are reported together."""
        results, faults = {}, []
        for name in tqdm(names, "Reading labels", leave=False, disable=None, delay=2):
            try:
                results[name] = read(self.root / name)
            except (InputError, OSError) as error:
                faults.append(str(error))
        if len(faults) > _FAULTS_SHOWN:
            faults[_FAULTS_SHOWN:] = [f"and {len(faults) - _FAULTS_SHOWN} more files with faults"]
        if faults:
            raise InputError("\n".join(faults))
        return results


def _search(folder: Path) -> list[Path]:
    search = FileSearch(folder)
    files = list(search.files())
    skipped = search.skipped.items()
    remark(folder, "left out", [f"{p} ({why})" for p, why in skipped if why not in (HIDDEN, OURS)])
    return files


def remark(source: object, fate: str, names: Collection[str]) -> None:
    """Warn of the files that met `fate`, if there are any."""
    if names:
        log_once(f"{source}: {fate} ({len(names)}): {some_of(names, 2)}", WARNING)


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8: {error}") from error


def read_lines(path: Path) -> dict[int, str]:
    """The lines that aren't blank, by their numbers from 1."""
    lines = enumerate(read_text(path).splitlines(), 1)
    return {number: line.strip() for number, line in lines if line.strip()}


def find_images(folder: Path, names: Mapping[Any, str]) -> dict[Any, str]:
    """`names`, with those that are stale replaced by the paths of those images from `folder`."""
    stale = [key for key, name in names.items() if not (folder / name).is_file()]
    if not stale or not folder.is_dir():
        return dict(names)
    try:
        found = match_files(names, {name: name for name in Files(folder).images})
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
    moved = {key: found[key] for key in stale if key in found}
    examples = [f"{names[key]} is {name}" for key, name in moved.items()]
    remark(folder, "images that were found under another path", examples)
    return {**names, **moved}


def folders_of(names: Iterable[str]) -> set[str]:
    return set(map(posixpath.dirname, names))
