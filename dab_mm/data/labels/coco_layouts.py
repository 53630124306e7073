"""Where tools put COCO files, and their images."""

import re
from collections import defaultdict
from pathlib import Path

from dab_mm.data.labels.files import Files
from dab_mm.data.names import split_named_in
from dab_mm.errors import InputError, some_of

_SPLIT_NAMES = {"train": ["train", "default"], "val": ["val", "valid"], "test": ["test"]}
_USUAL_FILES = [
    "annotations/instances_{}2017.json",
    "annotations/instances_{}2014.json",
    "annotations/instances_{}.json",  # CVAT
    "annotations/{}.json",
    "annotations/{}_cocoformat.json",  # MMDetection's and MMTracking's converters
    "{}/_annotations.coco.json",  # Roboflow
]
_IMAGES_KEY = re.compile(rb'"images"\s*:\s*\[')


def usual_coco_files(folder: Path) -> dict[str, Path]:
    """By split, the files that need no search."""
    found = {}
    for split, names in _SPLIT_NAMES.items():
        files = (folder / pattern.format(name) for name in names for pattern in _USUAL_FILES)
        if file := next(filter(Path.is_file, files), None):
            found[split] = file
    return found


def find_coco_files(files: Files) -> dict[str, Path]:
    """By split. A file that is named after none is for training, if there is no other."""
    found = usual_coco_files(files.root)
    candidates = defaultdict(list)
    for name in files.ending_in(".json"):
        if (split := split_named_in(name)) not in found and _is_coco(files.root / name):
            candidates[split].append(files.root / name)
    unnamed = candidates.pop(None, [])
    if unnamed and not (found or candidates):
        candidates["train"] = unnamed
    for split, paths in candidates.items():
        if len(paths) > 1:
            raise InputError(f"{files.root}: has several COCO files. Give one of {some_of(paths)}")
        found[str(split)] = paths[0]
    return found


def _is_coco(path: Path) -> bool:
    """By its keys, without parsing it, so that a file that is broken gets its own message."""
    text = path.read_bytes().replace(b"\0", b"")  # of UTF-16
    is_cut_short = not text.rstrip().endswith(b"}")
    return bool(_IMAGES_KEY.search(text)) and (b'"annotations"' in text or is_cut_short)


def image_folder(annotations: Path) -> Path:
    """The folder in which, or below which, the images of a COCO file lie."""
    if annotations.parent.name.lower() != "annotations":
        return annotations.parent
    folder = annotations.parent.parent
    name = annotations.stem.removeprefix("instances_").removesuffix("_cocoformat")
    candidates = (folder / name, folder / "images" / name, folder / "images")
    return next(filter(Path.is_dir, candidates), folder)
