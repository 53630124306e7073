"""Tracking boxes that another detector has found."""

from pathlib import Path

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dab_mm.apis.results import Tracks
from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.footage import Footage
from dab_mm.tracking import TransCenterTracker


class ReadyDetections:
    """In a `Tracker`'s place, tracks the boxes of a MOTChallenge file of detections."""

    def __init__(self, path: Path, score_thr: float | None, frame_rate: float | None) -> None:
        self.rows, self.frame_rate = mot_file.read_rows(path), frame_rate
        self._categories = np.unique(self.rows["category"])
        self.classes = tuple(map(mot_sequences.class_name, self._categories.tolist()))
        names_file = path.with_suffix(mot_file.CLASS_NAMES_ENDING)
        self.class_names = mot_file.read_class_names(names_file) if names_file.is_file() else {}
        self.reported_labels = list(range(len(self.classes)))
        self._tracker = TransCenterTracker()
        self._tracker.override(score_thr=score_thr)

    def track(self, number: int, image: np.ndarray) -> Tracks:
        rows = mot_file.in_frame(self.rows, number)
        sample = DetDataSample(metainfo=dict(frame_id=number, frame_rate=self.frame_rate))
        sample.pred_instances = InstanceData(
            bboxes=torch.from_numpy(mot_file.corners(rows)),
            scores=torch.from_numpy(rows["score"].copy()),
            labels=torch.from_numpy(self._categories.searchsorted(rows["category"])),
        )
        sample.pred_track_instances = self._tracker.track(sample)
        return Tracks.of(sample, self.classes, image)

    def blank_footage(self, name: str) -> Footage:
        """For a sequence that has no frames."""
        numbers = np.unique(self.rows["frame"]).tolist()
        frames = ((number, np.zeros((0, 0, 3), np.uint8)) for number in numbers)
        return Footage(name, frames, self.frame_rate, len(numbers), is_blank=True)
