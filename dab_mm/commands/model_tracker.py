"""Tracking footage with a checkpoint or an exported model."""

from collections.abc import Iterable, Iterator
from typing import Any

from dab_mm.apis.results import Tracks
from dab_mm.apis.tracker import Tracker
from dab_mm.data.categories import categories_of, names_to_save
from dab_mm.data.footage import open_footage
from dab_mm.data.frames import Footage, Frame


class ModelTracker:
    """`settings` are `Tracker`'s."""

    def __init__(self, checkpoint: str, **settings: Any) -> None:
        self._tracker = Tracker(checkpoint, **settings)
        self.classes, self.can_explain = self._tracker.classes, self._tracker.can_explain
        self.reported_labels, self.tiling = self._tracker.reported_labels, self._tracker.tiling
        self.categories = categories_of(self.classes)
        self.class_names = names_to_save(self.classes, self.categories)

    def open(self, source: str) -> Footage:
        return open_footage(source)

    def follow(self, frames: Iterable[Frame], footage: Footage) -> Iterator[tuple[Frame, Tracks]]:
        self._tracker.reset()
        previous = None
        for frame in frames:
            if previous is not None:
                self._tracker.skip(frame.number - previous - 1)
            self._tracker.frame_rate, previous = footage.rate_at(frame), frame.number
            yield frame, self._tracker.update(frame.pixels)
