"""``dab-mm track``: from footage to a MOTChallenge file and a video."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from tqdm import tqdm

from dab_mm.apis.threads import ahead, behind
from dab_mm.apis.tracker import Tracker, Tracks
from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.clip import common_name
from dab_mm.data.footage import Footage
from dab_mm.data.video import video_writer
from dab_mm.errors import InputError
from dab_mm.files import drafted
from dab_mm.tracking import TransCenterTracker
from dab_mm.visualization.tracks import TrackPainter


class ReadyDetections:
    """In a `Tracker`'s place, tracks the boxes of a MOTChallenge file of detections."""

    def __init__(self, path: Path, score_thr: float | None, frame_rate: float | None) -> None:
        self.rows, self.frame_rate = mot_file.read_rows(path), frame_rate
        self._categories = np.unique(self.rows["category"])
        self.classes = tuple(map(mot_sequences.class_name, self._categories.tolist()))
        self.reported_labels = list(range(len(self.classes)))
        self._matcher = TransCenterTracker()
        if score_thr is not None:
            self._matcher.score_thr = self._matcher.birth_thr = score_thr

    def track(self, number: int, image: np.ndarray) -> Tracks:
        rows = mot_file.in_frame(self.rows, number)
        sample = DetDataSample(metainfo=dict(frame_id=number, frame_rate=self.frame_rate))
        sample.pred_instances = InstanceData(
            bboxes=torch.from_numpy(mot_file.corners(rows)),
            scores=torch.tensor(rows["score"].tolist()),
            labels=torch.from_numpy(self._categories.searchsorted(rows["category"])),
        )
        sample.pred_track_instances = self._matcher.track(sample)
        return Tracks.of(sample, self.classes, image)

    def blank_footage(self, name: str) -> Footage:
        """For a sequence that has no frames."""
        numbers = np.unique(self.rows["frame"]).tolist()
        frames = ((number, np.zeros((0, 0, 3), np.uint8)) for number in numbers)
        return Footage(name, frames, self.frame_rate, len(numbers))


def track_footage(
    tracker: Tracker | ReadyDetections,
    footage: Footage,
    out: Path,
    video: bool = True,
    explain: bool = False,
) -> list[BaseException]:
    """Returns what cut the run short, an unreadable frame or Ctrl-C. The frames so far are kept."""
    categories = _categories(tracker.classes)
    with_categories = set(categories[tracker.reported_labels]) != {mot_file.PERSON}
    painter = TrackPainter(tracker.classes if with_categories else ())
    with ExitStack() as files:
        draft = files.enter_context(drafted(out / f"{footage.name}.txt"))
        text = files.enter_context(draft.open("w"))
        film, explained = (
            files.enter_context(video_writer(out / name, footage.frame_rate)) if wanted else None
            for name, wanted in (
                (f"{footage.name}.mp4", video),
                (f"{footage.name}_explained.mp4", explain),
            )
        )

        def write(number: int, tracks: Tracks) -> None:
            columns = tracks.ids, tracks.boxes, tracks.scores, categories[tracks.labels]
            mot_file.write_rows(text, mot_file.result_rows(number, *columns), with_categories)
            if film:
                film(painter.paint(tracks.image, tracks.boxes, tracks.ids, tracks.labels))
            if explained:
                explained(tracks.explain())

        write_later = files.enter_context(behind(write))
        try:
            for number, tracks in _tracked(tracker, footage):
                write_later(number, tracks)
        except (KeyboardInterrupt, InputError) as fault:
            return [fault]
    return []


def _tracked(tracker: Tracker | ReadyDetections, footage: Footage) -> Iterator[tuple[int, Tracks]]:
    for number, image in tqdm(
        ahead(footage.frames), total=footage.length, unit="frame", disable=None
    ):
        ready = isinstance(tracker, ReadyDetections)
        yield number, tracker.track(number, image) if ready else tracker.update(image)  # type: ignore[union-attr]


def _categories(classes: Sequence[str]) -> np.ndarray:
    """Each label's number in a MOTChallenge file: the one that its name tells, or its place."""
    numbered = mot_sequences.numbered_classes(map(common_name, classes))
    return np.array(
        list(numbered) if len(numbered) == len(classes) else range(1, len(classes) + 1), int
    )
