"""Ultralytics' data.yaml, whose paths are often those of another machine."""

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from dab_mm.data.labels.files import Files, read_text, remark
from dab_mm.data.labels.label_files import Splits, list_entries, listed_images
from dab_mm.data.labels.yolo import YoloLabels
from dab_mm.data.names import split_called, split_of_folder
from dab_mm.errors import InputError, some_of

YAML_SUFFIXES = (".yaml", ".yml")
_USUAL_STEMS = ("data", "dataset")
_NAMES_KEY = re.compile(rb"^\W*names\W*:", re.MULTILINE)


def find_data_yaml(files: Files) -> Path | None:
    """The one nearest to the top, and of those, the one with the usual name."""
    paths = (files.root / name for name in files.ending_in(*YAML_SUFFIXES))
    ranks = {
        path: (len(path.parts), path.stem.lower() not in _USUAL_STEMS)
        for path in paths
        if path.stem.lower() in _USUAL_STEMS or _NAMES_KEY.search(path.read_bytes())
    }
    best = [path for path, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1:
        raise InputError(f"{files.root}: has several data sets. Give one of {some_of(best)}")
    return next(iter(best), None)


def read_data_yaml(path: Path) -> YoloLabels:
    settings = _read_settings(path)
    classes = _class_names(settings, path)
    places = _find_places(settings, path)
    folders = {folder for found in places.values() for x in found for folder in _folders(x, path)}
    files = Files(path.parent, folders | {_labels_folder(x) for x in folders} if folders else None)
    splits: Splits = {
        split: [name for place in found for name in _images_of(place, files)]
        for split, found in places.items()
    }
    return YoloLabels(path, files, classes, splits, has_keypoints="kpt_shape" in settings)


def _read_settings(path: Path) -> dict[str, Any]:
    try:  # every value as text, so that the class "no" doesn't become False
        settings = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path}: broken YAML: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path}: not a YOLO data file, with the keys train, val and names")
    return {key.lower(): value for key, value in settings.items() if value not in ("", "null", "~")}


def _class_names(settings: dict[str, Any], path: Path) -> dict[int, str]:
    names = settings.get("names", [])
    try:
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        classes = {int(label): name.strip() for label, name in pairs}
    except (AttributeError, ValueError) as error:
        raise InputError(f"{path}: names must be a list, or a name for each number") from error
    if classes and str(settings.get("nc", len(classes))).removesuffix(".0") != str(len(classes)):
        raise InputError(f"{path}: nc is {settings['nc']}, but there are {len(classes)} names")
    return classes


def _find_places(settings: dict[str, Any], path: Path) -> dict[str, list[Path]]:
    """Each split's folders and lists. With none at all, the file gives only the names."""
    base = str(settings.get("path", "")).replace("\\", "/")
    entries = [
        (split, posixpath.join(base, str(entry).replace("\\", "/")))
        for key, value in settings.items()
        if (split := split_called(key))
        for entry in (value if isinstance(value, list) else [value])
    ]
    found = _locate((entry for _, entry in entries), path.parent)
    places: dict[str, list[Path]] = {}
    for split, entry in entries:
        if entry in found:
            places.setdefault(split, []).append(found[entry])
    for split, entry in entries:
        if entry not in found and places and (split == "train" or split in places):
            raise InputError(f"{path}: {split} names {entry}, which is neither there nor nearby")
    missing = [f"{split} ({entry})" for split, entry in entries if entry not in found]
    remark(path, "not used, as they name nothing that exists", missing)
    return places


def _locate(entries: Iterable[str], root: Path) -> dict[str, Path]:
    """Where each entry is: as it is written, or else below `root`.

    A data set that was copied still names the original, so then its own folders come first.
    """
    written, below = {}, {}
    for entry in entries:
        if os.path.lexists(place := os.path.normpath(root / entry)):
            written[entry] = Path(place)
        if tail := _tail_below(root, entry):
            below[entry] = tail
    is_copy = written.keys() <= below.keys() and not any(
        place.is_relative_to(root) for place in written.values()
    )
    return below if is_copy else below | written


def _tail_below(root: Path, entry: str) -> Path | None:
    """The longest end of the path that exists. ``valid/images`` is never cut to ``images``."""
    parts = [part for part in PurePosixPath(entry).parts if part not in ("/", "..")]
    shortest = 2 if len(parts) > 1 and split_of_folder(parts[-2]) else 1
    tails = (root.joinpath(*parts[start:]) for start in range(len(parts) - shortest + 1))
    return next(filter(Path.exists, tails), None)


def _folders(place: Path, data_yaml: Path) -> Iterable[Path]:
    """The folders of a place's images."""
    if place.is_dir():
        return [place]
    named = set(map(posixpath.dirname, list_entries(place)))
    for root in (place.parent, data_yaml.parent):
        if len(found := _locate(named, root)) == len(named):
            return found.values()
    return [data_yaml.parent]


def _labels_folder(images: Path) -> Path:
    """``labels`` in the place of the last ``images``. Without one, labels lie with the images."""
    for folder in (images, *images.parents):
        if folder.name.lower() == "images":
            siblings = (x for x in folder.parent.iterdir() if x.name.lower() == "labels")
            places = (sibling / images.relative_to(folder) for sibling in siblings)
            return next(filter(Path.is_dir, places), images)
    return images


def _images_of(place: Path, files: Files) -> list[str]:
    if not place.is_dir():
        return listed_images(place, files.images)
    start = f"{files.name_of(place)}/".removeprefix("./")
    return [name for name in files.images if name.startswith(start)]
