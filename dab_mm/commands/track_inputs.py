"""Finding the footage that ``dab-mm track`` was given."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from dab_mm.commands.inputs import OTHER_KIND
from dab_mm.commands.outcome import skipped_line
from dab_mm.data import mot_sequences, urls
from dab_mm.data.file_search import FileSearch
from dab_mm.data.images import natural_order
from dab_mm.data.labelled_videos import videos_in
from dab_mm.data.media import kind_of
from dab_mm.errors import InputError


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


def find_one_footage(given: Sequence[str]) -> tuple[list[str], list[str]]:
    """As `find_footage`, for a text file of detections. A folder of frames then stands alone."""
    (first, *others), causes = find_footage(given)
    if others and list(map(Path, given)) != [Path(first)]:
        raise InputError(f"a .txt of detections is of one footage, not of {1 + len(others)}")
    return [first], causes + ["other footage in the folder"] * len(others)


def _footage_in(top: Path) -> tuple[list[Path], dict[Path, str]]:
    """Its sequences, videos and folders of frames at any depth, and the files that are none."""
    search, is_sequence = FileSearch(top), cache(_is_one_sequence)
    folders: dict[Path, set[Path]] = defaultdict(set)
    for file in search.files():
        folders[file.parent].add(file)
    num_subfolders = Counter(folder.parent for folder in folders if folder != top)
    found = {top} if is_sequence(top) else set()
    skipped = dict(search.skipped)
    for folder, files in sorted(folders.items()):
        kinds = {file: kind_of(file) for file in files}
        pictures = {file for file in files if kinds[file] == "picture"}
        videos = {file for file in files if kinds[file] == "video"}
        upwards = (above for above in (folder, *folder.parents) if above not in top.parents)
        if sequences := list(filter(is_sequence, upwards)):
            found.add(sequences[-1])
            others = files - pictures if pictures else videos  # the rest are its labels
            skipped |= dict.fromkeys(others, "in a sequence, but not its frames")
            continue
        found.update(videos)
        skipped |= dict.fromkeys(files - pictures - videos, OTHER_KIND)
        # A picture for each video or folder, or fewer, are thumbnails or covers.
        are_frames = len(pictures) > max(len(videos), num_subfolders[folder])
        if are_frames and found.isdisjoint(folder.parents):
            found.add(folder)
        else:
            skipped |= dict.fromkeys(pictures, "picture that is no frame")
    # The video of a sequence is tracked as that sequence.
    used = set(map(_video_of, filter(is_sequence, found)))
    return (
        sorted((path for path in found if path.absolute() not in used), key=natural_order),
        {path: cause for path, cause in skipped.items() if path.absolute() not in used},
    )


def _is_one_sequence(folder: Path) -> bool:
    """A folder of videos may hold the labels of one of them."""
    is_sequence = mot_sequences.is_sequence(folder)
    return is_sequence and (len(videos_in(folder)) < 2 or mot_sequences.has_frames(folder))


def _video_of(sequence: Path) -> Path | None:
    with suppress(InputError):  # it is reported when the sequence is opened
        return mot_sequences.video_of(sequence)
    return None
