"""``dab-mm track``: from footage to a MOTChallenge file and a video."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from tqdm import tqdm

from dab_mm.apis.threads import ahead, behind
from dab_mm.apis.tracker import Tracker, Tracks
from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.clip import common_name
from dab_mm.data.footage import Footage, open_footage
from dab_mm.data.video import video_writer
from dab_mm.errors import InputError
from dab_mm.files import drafted
from dab_mm.tracking import TransCenter, TransCenterTracker
from dab_mm.visualization.tracks import TrackPainter


class ReadyDetections:
    """In a `Tracker`'s place, tracks the boxes of a MOTChallenge file of detections."""

    def __init__(self, path: Path, score_thr: float | None, frame_rate: float | None) -> None:
        self.rows, self.frame_rate = mot_file.read_rows(path), frame_rate
        self._categories = np.unique(self.rows["category"])
        self.classes = tuple(map(mot_sequences.class_name, self._categories.tolist()))
        self.reported_labels = list(range(len(self.classes)))
        self._matcher = TransCenterTracker()
        self._matcher.require_score(score_thr)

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
        return Footage(name, frames, self.frame_rate, len(numbers), is_blank=True)


def open_tracker(
    source: str, frame_rate: float | None, checkpoint: str, **settings: Any
) -> tuple[Tracker | ReadyDetections, Footage]:
    """`checkpoint` may be a text file of detections. `settings` are `Tracker`'s."""
    folder, is_ready = Path(source).absolute(), Path(checkpoint).suffix.lower() == ".txt"
    if is_ready and settings["classes"]:
        raise InputError("--classes is for checkpoints, not for ready detections")
    if is_ready and mot_sequences.is_sequence(folder) and not mot_sequences.has_frames(folder):
        frame_rate = frame_rate or mot_sequences.frame_rate(folder)
        ready = ReadyDetections(Path(checkpoint), settings["score_thr"], frame_rate)
        return ready, ready.blank_footage(folder.name)
    footage = open_footage(source)
    footage = replace(footage, frame_rate=frame_rate or footage.frame_rate)
    if is_ready:
        return ReadyDetections(Path(checkpoint), settings["score_thr"], footage.frame_rate), footage
    return Tracker(checkpoint, **settings, frame_rate=footage.frame_rate), footage


class Outputs(NamedTuple):
    text: Path
    video: Path | None
    explanation: Path | None


def outputs_of(
    tracker: Tracker | ReadyDetections, footage: Footage, out: Path, video: bool, explain: bool
) -> Outputs:
    if explain and not isinstance(getattr(tracker, "model", None), TransCenter):
        raise InputError("--explain needs a TransCenter checkpoint. See dab-mm detect --explain")
    return Outputs(
        text=out / f"{footage.name}.txt",
        video=out / f"{footage.name}.mp4" if video and not footage.is_blank else None,
        explanation=out / f"{footage.name}_explained.mp4" if explain else None,
    )


def track_footage(
    tracker: Tracker | ReadyDetections, footage: Footage, outputs: Outputs
) -> tuple[str, list[BaseException]]:
    """Returns a summary, and what cut the run short, such as a bad frame or Ctrl-C. The frames so
    far are kept.
    """
    faults: list[BaseException] = []
    num_frames, ids = 0, set()
    categories = _categories(tracker.classes)
    with_categories = set(categories[tracker.reported_labels]) != {mot_file.PERSON}
    painter = TrackPainter(tracker.classes if with_categories else ())
    with ExitStack() as files:
        text = files.enter_context(files.enter_context(drafted(outputs.text)).open("w"))
        film, explained = (
            files.enter_context(video_writer(path, footage.frame_rate)) if path else None
            for path in (outputs.video, outputs.explanation)
        )

        def write(number: int, tracks: Tracks) -> None:
            columns = tracks.ids, tracks.boxes, tracks.scores, categories[tracks.labels]
            mot_file.write_rows(text, mot_file.result_rows(number, *columns), with_categories)
            if film:
                film(painter.paint(tracks.image, tracks.boxes, tracks.ids, tracks.labels))
            if explained:
                explained(tracks.explain())

        write_later = files.enter_context(behind(write))
        frames = tqdm(ahead(footage.frames), total=footage.length, unit="frame", disable=None)
        try:
            for number, image in frames:
                if isinstance(tracker, ReadyDetections):
                    tracks = tracker.track(number, image)
                else:
                    tracks = tracker.update(image)
                write_later(number, tracks)
                num_frames += 1
                ids.update(tracks.ids.tolist())
        except (KeyboardInterrupt, InputError, FloatingPointError) as fault:
            faults.append(fault)
    hint = "" if ids else " A lower --score-thr may start some."
    return f"Frames: {num_frames}. Tracks: {len(ids)}.{hint}", faults


def _categories(classes: Sequence[str]) -> np.ndarray:
    """Each label's number in a MOTChallenge file: the one that its name tells, or its place."""
    numbered = mot_sequences.numbered_classes(map(common_name, classes))
    return np.array(
        list(numbered) if len(numbered) == len(classes) else range(1, len(classes) + 1), int
    )
