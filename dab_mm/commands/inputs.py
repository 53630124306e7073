"""Finding the pictures, videos and footage that a command was given."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dab_mm.commands.outcome import skipped_line
from dab_mm.data import mot_sequences, urls
from dab_mm.data.file_search import FileSearch
from dab_mm.data.images import natural_order
from dab_mm.data.media import kind_of
from dab_mm.errors import InputError

_OTHER_KIND = "neither picture nor video"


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


def find_footage(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The sources for `open_footage`, each once, and why each other file was left out."""
    sources: dict[str, str] = {}
    skipped: dict[Path, str] = {}
    for source in given:
        path = Path(source)
        if urls.scheme_of(source) or (source.isdecimal() and not path.exists()):
            sources[source] = source
            continue
        if not path.exists():
            raise InputError(f"{source}: no such file or folder")
        found, left_out = _footage_in(path) if path.is_dir() else ([path], {})
        skipped |= left_out
        for footage in found:
            sources.setdefault(os.path.realpath(footage), str(footage))
    causes = [cause for path, cause in skipped.items() if os.path.realpath(path) not in sources]
    if not sources:
        raise InputError(f"{', '.join(given)}: holds no images or videos{skipped_line(causes)}")
    return list(sources.values()), causes


def _footage_in(top: Path) -> tuple[list[Path], dict[Path, str]]:
    """Its videos, sequences and folders of frames at any depth, and the files that are none."""
    search, is_sequence = FileSearch(top), cache(mot_sequences.is_sequence)
    by_folder = defaultdict(list)
    for file in search.files():
        by_folder[file.parent].append(file)
    found = {top} if is_sequence(top) else set()
    skipped = dict(search.skipped)
    for folder, files in by_folder.items():
        kinds = {file: kind_of(file) for file in files}
        pictures, videos = ([f for f in files if kinds[f] == kind] for kind in ("picture", "video"))
        within = [top / above for above in (folder / "_").relative_to(top).parents]
        if sequences := list(filter(is_sequence, within)):
            found.add(sequences[-1])
            if pictures:  # the other folders hold its labels
                skipped |= {file: "not a picture" for file in files if kinds[file] != "picture"}
            continue
        skipped |= {file: _OTHER_KIND for file in files if not kinds[file]}
        found.update(videos)
        # A lone picture, or one for each video, is a cover or a thumbnail.
        if len(pictures) > max(len(videos), len(by_folder) > 1):
            found.add(folder)
        else:
            skipped |= dict.fromkeys(pictures, "still picture")
    return sorted(found, key=natural_order), skipped


def _absolute(path: Path) -> Path:
    """A file keeps its own name, even if it is a link."""
    if path.is_file():
        return path.parent.resolve() / path.name
    return Path(os.path.realpath(path))


def _cause_to_skip(file: Path) -> str | None:
    return None if kind_of(file) else _OTHER_KIND
