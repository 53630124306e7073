"""The layouts in which data sets come."""

from pathlib import Path
from typing import NamedTuple

from dab_mm.data.mot_sequences import find_sequences
from dab_mm.errors import InputError

_SPLIT_NAMES = {"train": ["train"], "val": ["val", "valid"], "test": ["test"]}
_ANNOTATION_FILES = [
    "annotations/instances_{}2017.json",
    "annotations/instances_{}2014.json",
    "annotations/instances_{}.json",
    "annotations/{}.json",
    "annotations/{}_cocoformat.json",  # MMDetection's and MMTracking's converters
    "{}/_annotations.coco.json",  # Roboflow
]


class Split(NamedTuple):
    annotations: Path
    images: Path


def find_splits(folder: Path) -> dict[str, Split]:
    """Those of ``train``, ``val`` and ``test`` that `folder` has."""
    if not folder.is_dir():
        raise InputError(f"{folder}: {'is a file, not a' if folder.exists() else 'no such'} folder")
    splits: dict[str, Split] = {}
    for split, names in _SPLIT_NAMES.items():
        files = (folder / pattern.format(name) for pattern in _ANNOTATION_FILES for name in names)
        if file := next(filter(Path.is_file, files), None):
            splits[split] = Split(file, image_folder(file))
    if not splits:
        examples = ", ".join(pattern.format("train") for pattern in _ANNOTATION_FILES)
        raise InputError(
            f"{folder}: no COCO annotations. Looked for {examples}, and so for val. "
            "A tracker also takes MOTChallenge sequences, such as train/NAME/gt/gt.txt. "
            "Labels in YOLO or VOC format must be converted to COCO"
        )
    return splits


def find_sequence_splits(folder: Path) -> dict[str, Path]:
    """The folders of MOTChallenge sequences. Sequences in no split are for training and testing."""
    splits = {
        split: folder / name
        for split, names in _SPLIT_NAMES.items()
        for name in names
        if find_sequences(folder / name)
    }
    return splits or ({"train": folder, "test": folder} if find_sequences(folder) else {})


def image_folder(annotations: Path) -> Path:
    """Where the images of a COCO file lie."""
    folder = annotations.parent.parent
    if annotations.parent.name != "annotations":
        return annotations.parent
    name = annotations.stem.removeprefix("instances_").removesuffix("_cocoformat")
    candidates = (folder / name, folder / "images" / name, folder / "images")
    return next(filter(Path.is_dir, candidates), folder)
