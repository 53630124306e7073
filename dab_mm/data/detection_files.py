"""Files of ready detections, and which of their boxes belong to a frame."""

import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np

from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.categories import categories_of, names_to_save
from dab_mm.data.clip import nfc
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.frames import Footage, Frame
from dab_mm.errors import InputError, some_of
from dab_mm.outputs import digest_of

Pages = dict[int | None, np.ndarray]  # the rows of each frame of a file


class TextDetections:
    """A MOTChallenge file, which is of one footage. A row's category is an index into `classes`."""

    best_score_thr = None

    def __init__(self, path: Path) -> None:
        self._rows = mot_file.read_rows(path)
        self.categories, self._rows["category"] = np.unique(
            self._rows["category"], return_inverse=True
        )
        names_file = path.with_suffix(mot_file.CLASS_NAMES_ENDING)
        self.class_names = mot_file.read_class_names(names_file) if names_file.is_file() else {}
        self.classes = tuple(
            self.class_names.get(category, mot_sequences.class_name(category))
            for category in self.categories.tolist()
        )

    def rows_of(self, frame: Frame) -> np.ndarray | None:
        return mot_file.in_frame(self._rows, frame.number)

    def blank_footage(self, sequence: Path) -> Footage:
        """For a sequence that has no frames."""
        numbers = np.unique(self._rows["frame"]).tolist()
        frames = (Frame(number, np.zeros((0, 0, 3), np.uint8)) for number in numbers)
        frame_rate = mot_sequences.frame_rate(sequence)
        return Footage(sequence.name, frames, frame_rate, len(numbers), is_blank=True)


class CocoDetections:
    """A COCO file, of any number of files. A row's category is an index into `classes`.

    ``dab-mm detect`` notes the digest of each image's file, so footage is known wherever it has
    been moved. An image without a digest is known by its name, with which the file's path must end.
    """

    def __init__(self, path: Path) -> None:
        coco = CocoFile(path)
        self._path, self.classes, ids = path, tuple(map(str, coco.classes)), sorted(coco.cats)
        are_numbers = all(isinstance(id, int) and id > 0 for id in ids)
        self.categories = categories_of(self.classes, ids if are_numbers else None)
        self.class_names = names_to_save(self.classes, self.categories)
        self._by_digest: dict[str, Pages] = defaultdict(dict)
        self._by_name: dict[tuple[str, ...], Pages] = defaultdict(dict)
        self._named_files: dict[tuple[str, ...], Path] = {}
        self._pages_of = lru_cache(1)(self._find_pages)
        labels = {id: label for label, id in enumerate(ids)}
        try:
            stored_thr = (coco.dataset["info"] or {}).get("best_score_thr")
            self.best_score_thr = None if stored_thr is None else float(stored_thr)
            for id, image in coco.imgs.items():
                self._add(image, _rows_of(coco.imgToAnns[id], labels))
        except KeyError as error:
            raise InputError(f"{path}: not a file of detections: a box has no {error}") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"{path}: not a file of detections: {error}") from error

    def require(self, footage: Footage) -> None:
        if not footage.files:
            raise InputError(f"{self._path} holds detections in files, not in a stream or camera")
        if not any(map(self._pages_of, footage.files)):
            raise InputError(
                f"{self._path} has no detections for this footage, or the footage has changed. "
                "Run dab-mm detect on it"
            )

    def rows_of(self, frame: Frame) -> np.ndarray | None:
        """None if the detector never saw the frame."""
        return self._pages_of(frame.file).get(frame.page)

    def _add(self, image: dict, rows: np.ndarray) -> None:
        name = PurePosixPath(nfc(image["file_name"]))
        if "digest" in image:
            page = image.get("frame")
            self._by_digest[image["digest"]][None if page is None else int(page)] = rows
            return
        self._by_name[name.parts][None] = rows
        if re.fullmatch(r"\d+\.jpg", name.name):  # it may be a frame of a video
            self._by_name[name.parent.parts][int(name.stem)] = rows

    def _find_pages(self, file: Path) -> Pages:
        if self._by_digest and file.is_file() and (pages := self._by_digest.get(digest_of(file))):
            return pages
        parts = tuple(map(nfc, file.absolute().parts))
        for name in (parts[start:] for start in range(len(parts))):
            if name in self._by_name:
                if (first := self._named_files.setdefault(name, file)) != file:
                    raise InputError(f"{self._path}: its {Path(*name)} was taken to be {first}")
                return self._by_name[name]
        return {}


def _rows_of(boxes: list[dict], labels: dict) -> np.ndarray:
    scores = np.array([box["score"] for box in boxes], float)
    if len(faulty := scores[~np.isfinite(scores)]):
        raise ValueError(f"a score is {some_of(faulty, 1)}")
    return mot_file.new_rows(
        len(boxes),
        box=[box["bbox"] for box in boxes],
        score=scores,
        category=[labels[box["category_id"]] for box in boxes],
    )
