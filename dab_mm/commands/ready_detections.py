"""Tracking boxes that a detector has already found."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dab_mm.apis.predictor import labels_of
from dab_mm.apis.results import Tracks
from dab_mm.association import frames as association
from dab_mm.association.online import OnlineTracker
from dab_mm.association.settings import TrackerSettings
from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.detection_files import CocoDetections, TextDetections
from dab_mm.data.footage import open_footage
from dab_mm.data.frames import Footage, Frame
from dab_mm.data.urls import scheme_of
from dab_mm.errors import InputError

READERS: dict[str, type[TextDetections | CocoDetections]] = {
    ".txt": TextDetections,
    ".json": CocoDetections,
}


class ReadyDetections:
    """Does the job of `ModelTracker` from a file. `settings` are those of `TrackerSettings`."""

    can_explain = False

    def __init__(self, path: Path, classes: Iterable[str] | None, **settings: Any) -> None:
        self._path, self._file = path, READERS[path.suffix.lower()](path)
        self.classes, self.categories = self._file.classes, self._file.categories
        self.class_names = self._file.class_names
        self.reported_labels = labels_of(classes, self.classes, path)
        self._tracker = OnlineTracker(TrackerSettings.for_detector(self._file.best_score_thr))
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
            rows = rows[np.isin(rows["category"], self.reported_labels)]
            given = association.Frame(
                corners=mot_file.corners(rows),
                scores=rows["score"],
                labels=rows["category"],
                image=None if footage.is_blank else frame.pixels,
                frame_rate=footage.rate_at(frame) or association.DEFAULT_FRAME_RATE,
            )
            boxes = self._tracker.update(given, frame.number)
            yield frame, Tracks(*boxes, self.classes, frame.pixels, given)
        if num_unseen:
            raise InputError(f"{num_unseen} of its frames are not in {self._path}: not tracked")


def _has_only_labels(folder: Path) -> bool:
    if not mot_sequences.is_sequence(folder):
        return False
    return not (mot_sequences.has_frames(folder) or mot_sequences.video_of(folder))
