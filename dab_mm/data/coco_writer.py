"""Writing detections as a COCO file, with none of them kept in memory."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

import numpy as np

DETECTIONS_FILE = "detections.json"


class CocoWriter:
    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.images: list[str] = []  # each as JSON, to follow the annotations
        self.num_annotations = 0

    def add(
        self,
        name: str,
        size: tuple,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        **more: object,
    ) -> None:
        """An image of `size` (height, width), its boxes as corners, and `more` for its record."""
        image_id = len(self.images) + 1
        image = dict(id=image_id, file_name=name, width=size[1], height=size[0], **more)
        self.images.append(json.dumps(image))
        boxes = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float).round(3)
        columns = (
            boxes,
            (boxes[:, 2] * boxes[:, 3]).round(2),
            scores.astype(float).round(7),
            labels + 1,
        )
        for box, area, score, category in zip(*(c.tolist() for c in columns), strict=True):
            record = dict(image_id=image_id, category_id=category, bbox=box, score=score)
            self._file.write(",\n" if self.num_annotations else "\n")
            self.num_annotations += 1
            self._file.write(
                json.dumps(dict(id=self.num_annotations, **record, area=area, iscrowd=0))
            )


@contextmanager
def coco_writer(file: IO[str], classes: Mapping[int, str], **info: object) -> Iterator[CocoWriter]:
    """`classes` are by label. A category's id is its label plus one."""
    categories = [dict(id=label + 1, name=name) for label, name in classes.items()]
    file.write(f'{{"info": {json.dumps(info)},\n')
    file.write(f'"categories": {json.dumps(categories)},\n"annotations": [')
    writer = CocoWriter(file)
    yield writer
    file.write('],\n"images": [\n' + ",\n".join(writer.images) + "]}\n")
