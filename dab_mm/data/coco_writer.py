"""Writing detections as a COCO file, in memory that doesn't grow with their number."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from dab_mm.files import drafted


class CocoWriter:
    def __init__(self, images: IO[str], annotations: IO[str]) -> None:
        self._files = {"images": images, "annotations": annotations}
        self.counts = dict.fromkeys(self._files, 0)

    def add(
        self, name: str, size: tuple, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray
    ) -> None:
        """An image of `size` (height, width), and its boxes as corners."""
        image_id = self._append("images", file_name=name, width=size[1], height=size[0])
        boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float).round(3)
        columns = (
            boxes,
            (boxes[:, 2] * boxes[:, 3]).round(2),
            scores.astype(float).round(7),
            labels + 1,
        )
        for box, area, score, category in zip(*(c.tolist() for c in columns), strict=True):
            record = dict(image_id=image_id, category_id=category, bbox=box, score=score)
            self._append("annotations", **record, area=area, iscrowd=0)

    def _append(self, kind: str, **record: object) -> int:
        self.counts[kind] = id = self.counts[kind] + 1
        self._files[kind].write(("\n" if id == 1 else ",\n") + json.dumps({"id": id, **record}))
        return id


@contextmanager
def coco_writer(path: Path, classes: Mapping[int, str]) -> Iterator[CocoWriter]:
    """`classes` are by label. A category's id is its label plus one."""
    categories = [dict(id=label + 1, name=name) for label, name in classes.items()]
    with drafted(path) as draft, draft.open("w") as file, TemporaryFile("w+") as annotations:
        file.write(f'{{"info": {{}},\n"categories": {json.dumps(categories)},\n"images": [')
        yield CocoWriter(file, annotations)
        file.write('],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")
