"""The formats and layouts in which data sets come."""

from pathlib import Path
from typing import NamedTuple

from dab_mm.data.labelled_videos import refuse_zipped_labels
from dab_mm.data.labels.coco_layouts import find_coco_files, image_folder, usual_coco_files
from dab_mm.data.labels.data_yaml import YAML_SUFFIXES, find_data_yaml, read_data_yaml
from dab_mm.data.labels.files import Files
from dab_mm.data.labels.label_files import LabelFiles
from dab_mm.data.labels.voc import VocLabels
from dab_mm.data.labels.yolo import YoloLabels, orphans_in
from dab_mm.data.mot_sequences import find_sequences, report_unlabelled_videos
from dab_mm.data.reading import shared_parse
from dab_mm.errors import InputError

_SEQUENCE_FOLDERS = {"train": ["train"], "val": ["val", "valid"], "test": ["test"]}


class Split(NamedTuple):
    """Some labelled images. `name` and `val_share` are as `CocoFile` takes them."""

    annotations: Path
    images: Path
    name: str | None = None
    val_share: float = 0


def find_splits(data: Path) -> dict[str, Split]:
    """Those of ``train``, ``val`` and ``test`` that a folder, a data.yaml or a COCO file has.

    Labels in no split are for training, but a COCO file by itself is a validation split.
    """
    if not data.exists():
        raise InputError(f"{data}: no such folder or file")
    if is_coco_file(data):
        return {"val": Split(data, image_folder(data))}
    if coco_files := _coco_files(data):
        return {split: Split(file, image_folder(file)) for split, file in coco_files.items()}
    labels = read_label_files(data)
    return {split: Split(labels.source, labels.files.root, split) for split in labels.splits}


def is_coco_file(data: Path) -> bool:
    return not data.is_dir() and data.suffix.lower() not in YAML_SUFFIXES


def _coco_files(data: Path) -> dict[str, Path]:
    if not data.is_dir():
        return {}
    usual = usual_coco_files(data)
    if {"train", "val"} <= usual.keys():
        return usual
    files = _files_in(data)
    return find_coco_files(files) if usual or not find_data_yaml(files) else {}


@shared_parse
def _files_in(folder: Path) -> Files:
    return Files(folder.resolve())


@shared_parse
def read_label_files(data: Path) -> LabelFiles:
    """The YOLO or Pascal VOC labels of a folder or a data.yaml."""
    if not data.is_dir():
        return read_data_yaml(data.parent.resolve() / data.name)
    files = _files_in(data)
    if data_yaml := find_data_yaml(files):
        return read_label_files(data_yaml)
    if len(files.pairs(".xml")) >= len(files.pairs(".txt")) and (voc := VocLabels.find(files)):
        return voc
    if files.pairs(".txt") or orphans_in(files):
        return YoloLabels(files.root, files)
    raise InputError(
        f"{data}: has no labels. Looked for COCO's .json files, YOLO's data.yaml or .txt files, "
        "and Pascal VOC's .xml files. A tracker also takes a video with its gt.txt, and "
        "MOTChallenge sequences, such as train/NAME/gt/gt.txt"
    )


def find_sequence_splits(folder: Path) -> dict[str, Path]:
    """The folders of MOTChallenge sequences. Sequences in no split are for training and testing."""
    splits = {
        split: folder / name
        for split, names in _SEQUENCE_FOLDERS.items()
        for name in names
        if find_sequences(folder / name)
    }
    return splits or ({"train": folder, "test": folder} if find_sequences(folder) else {})


def check_sequence_labels(data: Path) -> None:
    """Refuse labels that are still zipped, and name the videos that have none."""
    refuse_zipped_labels([data])
    splits = [data / name for names in _SEQUENCE_FOLDERS.values() for name in names]
    for folder in list(filter(Path.is_dir, splits)) or [data]:
        report_unlabelled_videos(folder)
