"""The files that ``dab-mm track`` writes for one footage."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from dab_mm.apis.results import Tracks
from dab_mm.commands.drawings import Drawings
from dab_mm.commands.model_tracker import ModelTracker
from dab_mm.commands.ready_detections import ReadyDetections
from dab_mm.data import mot_file
from dab_mm.data.frames import Footage, Frame
from dab_mm.data.track_table import TrackTable
from dab_mm.outputs import Outputs
from dab_mm.visualization.tracks import TrackPainter

# How each file's name ends.
TEXT, TABLE, CLASS_NAMES = ".txt", ".csv", mot_file.CLASS_NAMES_ENDING
VIDEO, EXPLAINED = ".mp4", "_explained.mp4"
_RESULTS = (TEXT, TABLE, CLASS_NAMES)


class TrackFiles:
    """Their names share a stem. They are drafts until `save`, and are deleted without it.

    Args:
        videos: The endings of those to draw.
    """

    def __init__(
        self,
        outputs: Outputs,
        footage: Footage,
        tracker: ModelTracker | ReadyDetections,
        videos: Sequence[str],
    ) -> None:
        self._outputs, self._footage, self._tracker = outputs, footage, tracker
        self._videos = () if footage.is_blank else videos
        self._reported = tracker.categories[tracker.reported_labels].tolist()
        self._with_categories = set(self._reported) != {mot_file.PERSON}
        self._painter = TrackPainter(tracker.classes if self._with_categories else ())
        self.stem = self._free_stem()
        self.written: list[str] = []

    def __enter__(self) -> "TrackFiles":
        with ExitStack() as stack:
            self._drafts = stack.enter_context(self._outputs.drafting())
            self.drawings = stack.enter_context(
                Drawings(self._outputs, self._drafts, self._footage.is_live)
            )
            self._write_class_names()
            self._results = stack.enter_context(ExitStack())
            self._text, table = (
                self._results.enter_context(self.drawings.open_results(self._draft(ending)))
                for ending in (TEXT, TABLE)
            )
            self._table = TrackTable(table)
            self._close = stack.pop_all().__exit__
        return self

    def __exit__(self, *error: Any) -> None:
        self._close(*error)

    def add(self, frame: Frame, tracks: Tracks) -> None:
        seconds, categories = self._footage.seconds_at(frame), self._tracker.categories
        columns = tracks.ids, tracks.boxes, tracks.scores, categories[tracks.labels]
        rows = mot_file.result_rows(frame.number, *columns)
        mot_file.write_rows(self._text, rows, self._with_categories)
        self._table.add(rows, seconds, tracks.names)
        paint = partial(self._painter.paint, tracks.image, tracks.boxes, tracks.ids, tracks.labels)
        for ending in self._videos:
            draw = paint if ending == VIDEO else tracks.explain
            self.drawings.add_frame(self.stem + ending, self._footage.frame_rate, draw, seconds)

    def save(self) -> None:
        """Place the results and then the videos, and remove what is left of an earlier run."""
        self._results.close()
        # Chosen again, because another command may have taken the name meanwhile.
        first_stem, self.stem = self.stem, self._free_stem()
        for ending in _RESULTS:
            if self._draft(ending).exists():
                place = partial(self._outputs.place, self._draft(ending), self.stem + ending)
                self.drawings.with_room(place)
                self.written.append(self.stem + ending)
        self.drawings.finish_videos(lambda name: self.stem + name.removeprefix(first_stem))
        self.written += self.drawings.written
        for ending in (CLASS_NAMES, VIDEO, EXPLAINED):
            if self.stem + ending not in self.written:
                self._outputs.remove(self.stem + ending)

    def _draft(self, ending: str) -> Path:
        return self._drafts / f"results{ending}"

    def _write_class_names(self) -> None:
        names = self._tracker.class_names
        if reported := {number: names[number] for number in self._reported if number in names}:
            mot_file.write_class_names(self._draft(CLASS_NAMES), reported)

    def _free_stem(self) -> str:
        """That of this footage's earlier results, if all its names are still free."""
        name, endings = self._footage.name, (*_RESULTS, *self._videos)
        earlier = [file.removesuffix(TEXT) for file in self._outputs.owned() if file.endswith(TEXT)]
        for stem in earlier:
            is_named_alike = re.fullmatch(rf"{re.escape(name)}(_\d+)?", stem)
            if is_named_alike and all(self._outputs.is_free(stem + end) for end in endings):
                return stem
        return self._outputs.free_stem(name, *endings)
