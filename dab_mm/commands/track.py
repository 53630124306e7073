"""``dab-mm track``: from footage to a MOTChallenge file and a video."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from tqdm import tqdm

from dab_mm.apis.results import Tracks
from dab_mm.apis.tracker import Tracker
from dab_mm.background import in_background, prefetch, uninterrupted
from dab_mm.commands.drawings import Drawings
from dab_mm.commands.outcome import Outcome, fault_of, renamed_line, skipped_line
from dab_mm.commands.ready_detections import ReadyDetections
from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.clip import common_name
from dab_mm.data.footage import Footage, open_footage
from dab_mm.errors import InputError
from dab_mm.outputs import Outputs
from dab_mm.tracking import BaseTransCenter
from dab_mm.visualization.tracks import TrackPainter

# How each file's name ends.
TEXT, CLASS_NAMES = ".txt", mot_file.CLASS_NAMES_ENDING
VIDEO, EXPLAINED = ".mp4", "_explained.mp4"


def track(
    source: str, out: Path, video: bool, explain: bool, frame_rate: float | None, **settings: Any
) -> Outcome:
    """`settings` are `Tracker`'s. If the run is cut short, the frames so far are kept."""
    # A camera never shows the same footage twice, so no run replaces an earlier recording.
    origin = source if Path(source).exists() else uuid4().hex
    outputs = Outputs(out, "dab-mm track", origin, keep=[source, settings["checkpoint"]])
    outputs.claim()
    tracker, footage = _open_tracker(source, frame_rate, **settings)
    if explain and not isinstance(getattr(tracker, "model", None), BaseTransCenter):
        raise InputError("--explain needs a TransCenter checkpoint. See dab-mm detect --explain")
    videos = [VIDEO] * (video and not footage.is_blank) + [EXPLAINED] * explain
    categories = _categories(tracker.classes)
    with_categories = set(categories[tracker.reported_labels]) != {mot_file.PERSON}
    painter = TrackPainter(tracker.classes if with_categories else ())
    faults: list[BaseException] = []
    ids: set[int] = set()
    num_frames = 0

    with outputs.drafting() as drafts, Drawings(outputs, drafts) as drawings:
        files = _Files(outputs, drafts, drawings, footage.name, videos)
        if names := _class_names(tracker):
            mot_file.write_class_names(files.draft(CLASS_NAMES), names)

        def write(number: int, tracks: Tracks) -> None:
            nonlocal num_frames
            columns = tracks.ids, tracks.boxes, tracks.scores, categories[tracks.labels]
            mot_file.write_rows(text, mot_file.result_rows(number, *columns), with_categories)
            num_frames += 1
            ids.update(tracks.ids.tolist())
            painters = {
                VIDEO: lambda: painter.paint(tracks.image, tracks.boxes, tracks.ids, tracks.labels),
                EXPLAINED: tracks.explain,
            }
            for ending in videos:
                drawings.add_frame(files.stem + ending, footage.frame_rate, painters[ending])

        with drawings.open_results(files.draft(TEXT)) as text:
            try:
                with in_background(write) as write_later:
                    for number, tracks in _results(tracker, footage, faults):
                        write_later(number, tracks)
            except KeyboardInterrupt as interrupt:
                faults.append(interrupt)
        if num_frames or not faults:
            uninterrupted(files.save)

    summary = f"Frames: {num_frames}. Tracks: {len(ids)}."
    if num_frames and not ids:
        summary += " A lower --score-thr may start some."
    summary += skipped_line(["hidden, or not a picture"] * footage.skipped)
    if files.written:
        summary += renamed_line(out, footage.name, files.stem)
    return Outcome(summary, [out / name for name in files.written], [*faults, *drawings.faults])


def _open_tracker(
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


def _results(
    tracker: Tracker | ReadyDetections, footage: Footage, faults: list[BaseException]
) -> Iterator[tuple[int, Tracks]]:
    """Each frame's number and tracks. Whatever ends them early goes to `faults`."""
    frames = tqdm(prefetch(footage.frames), total=footage.length, unit="frame", disable=None)
    previous = None
    try:
        for number, image in frames:
            if isinstance(tracker, ReadyDetections):
                yield number, tracker.track(number, image)
                continue
            if previous is not None:
                tracker.skip(number - previous - 1)
            yield number, tracker.update(image)
            previous = number
    except Exception as error:
        faults.append(fault_of(footage.name, error))


class _Files:
    """The results of one footage, whose names share a stem."""

    def __init__(
        self, outputs: Outputs, drafts: Path, drawings: Drawings, name: str, videos: list[str]
    ) -> None:
        self._outputs, self._drafts, self._drawings, self._name = outputs, drafts, drawings, name
        self._endings = [TEXT, CLASS_NAMES, *videos]
        self.stem = self._free_stem()
        self.written: list[str] = []

    def draft(self, ending: str) -> Path:
        return self._drafts / f"results{ending}"

    def save(self) -> None:
        """Place the results and then the videos, and remove what is left of an earlier run."""
        # Chosen again, because another command may have taken the name meanwhile.
        first_stem, self.stem = self.stem, self._free_stem()
        for ending in (TEXT, CLASS_NAMES):
            if self.draft(ending).exists():
                place = partial(self._outputs.place, self.draft(ending), self.stem + ending)
                self._drawings.with_room(place)
                self.written.append(self.stem + ending)
        self._drawings.finish_videos(lambda name: self.stem + name.removeprefix(first_stem))
        self.written += self._drawings.written
        for ending in (CLASS_NAMES, VIDEO, EXPLAINED):
            if self.stem + ending not in self.written:
                self._outputs.remove(self.stem + ending)

    def _free_stem(self) -> str:
        """That of this footage's earlier results, if all its names are still free."""
        earlier = [name.removesuffix(TEXT) for name in self._outputs.owned() if name.endswith(TEXT)]
        for stem in earlier:
            is_named_alike = re.fullmatch(rf"{re.escape(self._name)}(_\d+)?", stem)
            if is_named_alike and all(self._outputs.is_free(stem + e) for e in self._endings):
                return stem
        return self._outputs.free_stem(self._name, *self._endings)


def _class_names(tracker: Tracker | ReadyDetections) -> dict[int, str]:
    """The tracked classes by category, unless their names were made up from numbers."""
    if isinstance(tracker, ReadyDetections):
        return tracker.class_names
    classes, categories = tracker.classes, _categories(tracker.classes).tolist()
    are_labels = classes == tuple(map(str, range(len(classes))))
    are_categories = mot_sequences.numbered_classes(classes).keys() - {mot_file.PERSON}
    if are_labels or are_categories:
        return {}
    return {categories[label]: classes[label] for label in tracker.reported_labels}


def _categories(classes: Sequence[str]) -> np.ndarray:
    """Each label's number in a MOTChallenge file: the one that its name tells, or its place."""
    numbered = mot_sequences.numbered_classes(map(common_name, classes))
    return np.array(
        list(numbered) if len(numbered) == len(classes) else range(1, len(classes) + 1), int
    )
