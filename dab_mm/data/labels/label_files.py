"""What YOLO and Pascal VOC have in common: a file of labels for each image."""

import posixpath
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from dab_mm.data.image_formats import format_by_name
from dab_mm.data.images import ImageSizes, image_sizes_of
from dab_mm.data.labels.files import Files, folders_of, read_lines, remark
from dab_mm.data.names import SPLITS, match_files, split_called, split_of_folder
from dab_mm.errors import InputError, some_of

Size = tuple[int, int]  # width, height
Splits = dict[str, list[str]]  # the images of each

_OTHER_TASKS = ("action", "layout", "segmentation")  # beside VOC's ImageSets/Main


class LabelFiles(ABC):
    """A data set's labels. An image is opened only when its split is asked for."""

    format: str
    classes: dict[int, str]
    splits: Splits

    def __init__(self, source: Path, files: Files) -> None:
        self.source, self.files = source, files

    @abstractmethod
    def _in_pixels(self, image: str, sizes: ImageSizes) -> tuple[Size, list[dict]]:
        """The size that the image was labelled at, and its boxes as COCO's annotations."""

    def as_coco(self, split: str) -> dict[str, Any]:
        """What a COCO file of the split would hold. An image's id is its name."""
        if split not in self.splits:
            raise InputError(f"{self.source}: has no split {split}, only {some_of(self.splits)}")
        labelled = self.files.read_each(self._measured, self.splits[split])
        return dict(
            images=[
                dict(id=name, file_name=name, width=width, height=height)
                for name, ((width, height), _) in labelled.items()
            ],
            annotations=[
                dict(box, image_id=name) for name, (_, boxes) in labelled.items() for box in boxes
            ],
            categories=[dict(id=id, name=name) for id, name in self.classes.items()],
        )

    def _measured(self, path: Path) -> tuple[Size, list[dict]]:
        return self._in_pixels(self.files.name_of(path), image_sizes_of(path))

    def _refuse_orphans(self, orphans: Collection[str], paired: Collection[str]) -> None:
        """Labels without an image are a fault, unless they lie apart, as a backup does."""
        in_use = folders_of(paired)
        folders = {name: posixpath.dirname(name) for name in orphans}
        faulty = [n for n, f in folders.items() if f in in_use or split_of_folder(f) or not paired]
        if faulty:
            raise InputError(
                f"{self.source} has labels without an image, or with several images of their "
                f"name: {some_of(faulty)}"
            )
        remark(self.source, "left out, as labels that lie apart and have no image", orphans)

    def _images_beside(self, labelled: Collection[str]) -> list[str]:
        """The images of the folders that hold any `labelled` one."""
        folders = folders_of(labelled)
        return [name for name in self.files.images if posixpath.dirname(name) in folders]

    def _splits_by_lists(self, images: list[str]) -> Splits:
        """From files such as ``train.txt`` and ``ImageSets/Main/val.txt``."""
        splits: Splits = defaultdict(list)
        train_and_val = []
        for name in self.files.ending_in(".txt"):
            path = PurePosixPath(name.casefold())
            if name in self.files.pairs(".txt") or path.parent.name in _OTHER_TASKS:
                continue
            if split := split_called(path.stem):
                splits[split] += listed_images(self.files.root / name, images)
            elif path.stem == "trainval":
                train_and_val.append(self.files.root / name)
        if not splits["train"]:
            splits["train"] = [x for path in train_and_val for x in listed_images(path, images)]
        return {split: names for split, names in splits.items() if names}

    def _set_splits(self, splits: Mapping[str, list[str]], labelled: Collection[str]) -> None:
        """Keeps the splits that have labels, with no image in both training and validation."""
        kept = {split: set(splits.get(split, ())) for split in SPLITS}
        if kept["train"] and kept["train"] <= kept["val"]:
            remark(self.source, "not used, as it holds all the training images", ["the val split"])
            kept["val"] = set()
        both = kept["train"] & kept["val"]
        remark(self.source, "left out of training, as validation images", sorted(both))
        kept["train"] -= both
        self.splits = {s: sorted(x) for s, x in kept.items() if not x.isdisjoint(labelled)}
        if not self.splits:
            raise InputError(f"{self.source}: none of its images has a file of labels")

        used = {name for names in self.splits.values() for name in names}
        unused = [name for name in self.files.images if name not in used]
        unlisted = [name for name in unused if name in labelled]
        unlabelled = [name for name in unused if name not in labelled]
        remark(self.source, "left out, as images that no split lists", unlisted)
        remark(self.source, "left out, as images without labels", unlabelled)
        blank = sorted(used.difference(labelled))
        remark(self.source, "taken to show no object, as they have no file of labels", blank)

    def _find_splits(self, images: list[str], labelled: Collection[str]) -> None:
        """By lists, or else by the folders' names. Without either, `images` are for training."""
        splits = self._splits_by_lists(self._images_beside(labelled))
        if "train" not in splits:
            listed = {name for names in splits.values() for name in names}
            for name in images:
                if name not in listed:
                    split = split_of_folder(posixpath.dirname(name)) or "train"
                    splits.setdefault(split, []).append(name)
        self._set_splits(splits, labelled)


def list_entries(path: Path) -> list[str]:
    return [line.strip('"').replace("\\", "/") for line in read_lines(path).values()]


def listed_images(path: Path, images: Iterable[str]) -> list[str]:
    """Those of `images` that a list names, by a path, which may be stale, or by a stem."""
    entries = {entry: _with_any_suffix(entry) for entry in list_entries(path)}
    try:
        found = match_files(entries, {name: _with_any_suffix(name) for name in images})
    except InputError as error:
        raise InputError(f"{path}: {str(error).replace('.any', '')}") from error
    if missing := [entry for entry in entries if entry not in found]:
        raise InputError(f"{path} lists images that don't exist: {some_of(missing)}")
    return list(found.values())


def _with_any_suffix(name: str) -> str:
    """A stem may hold a dot, which must not be taken for the start of a suffix."""
    return (posixpath.splitext(name)[0] if format_by_name(Path(name)) else name) + ".any"
