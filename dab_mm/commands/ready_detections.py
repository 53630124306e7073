"""Tracking boxes that a detector has already found."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dab_mm.apis.predictor import labels_of
from dab_mm.apis.results import Tracks
from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.detection_files import CocoDetections, TextDetections
from dab_mm.data.footage import open_footage
from dab_mm.data.frames import Footage, Frame
from dab_mm.data.urls import scheme_of
from dab_mm.errors import InputError
from dab_mm.tracking import TransCenterTracker

READERS: dict[str, type[TextDetections | CocoDetections]] = {
    ".txt": TextDetections,
    ".json": CocoDetections,
}


class ReadyDetections:
    """Does the job of `ModelTracker` from a file. `settings` are those of `TrackerSettings`."""

    def __init__(self, path: Path, classes: Iterable[str] | None, **settings: Any) -> None:
        self._path, self._file = path, READERS[path.suffix.lower()](path)
        self.classes, self.categories = self._file.classes, self._file.categories
        self.class_names = self._file.class_names
        self.reported_labels = labels_of(classes, self.classes, path)
        self._tracker = TransCenterTracker.for_detector(self._file.best_score_thr)
        self._tracker.override(**settings)

    def open(self, source: str) -> Footage:
        if isinstance(self._file, CocoDetections):
            footage = open_footage(source)
            self._file.require(footage)
            return footage
        if not scheme_of(source) and _has_only_labels(Path(source)):
            return self._file.blank_footage(Path(source).absolute())
        return open_footage(source)

    def follow(self, frames: Iterable[Frame], footage: Footage) -> Iterator[tuple[Frame, Tracks]]:
        self._tracker.reset()
        num_unseen = 0
        for frame in frames:
            if (rows := self._file.rows_of(frame)) is None:
                num_unseen += 1
                continue
            metainfo = dict(frame_id=frame.number, frame_rate=footage.rate_at(frame))
            sample = DetDataSample(metainfo=metainfo)
            if not footage.is_blank:
                sample.set_metainfo(dict(image=frame.pixels))
            sample.pred_instances = self._wanted(rows)
            sample.pred_track_instances = self._tracker.track(sample)
            yield frame, Tracks.of(sample, self.classes, frame.pixels)
        if num_unseen:
            raise InputError(f"{num_unseen} of its frames are not in {self._path}: not tracked")

    def _wanted(self, rows: np.ndarray) -> InstanceData:
        rows = rows[np.isin(rows["category"], self.reported_labels)]
        return InstanceData(
            bboxes=torch.from_numpy(mot_file.corners(rows)),
            scores=torch.from_numpy(rows["score"].copy()),
            labels=torch.from_numpy(rows["category"].copy()),
        )


def _has_only_labels(folder: Path) -> bool:
    if not mot_sequences.is_sequence(folder):
        return False
    return not (mot_sequences.has_frames(folder) or mot_sequences.video_of(folder))
