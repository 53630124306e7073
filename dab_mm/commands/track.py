"""``dab-mm track``: from footage to MOTChallenge files, tables and videos."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from uuid import uuid4

from tqdm import tqdm

from dab_mm.apis.results import Tracks
from dab_mm.background import in_background, prefetch, uninterrupted
from dab_mm.commands.model_tracker import ModelTracker
from dab_mm.commands.outcome import Outcome, fault_of, renamed_line, size_lines, skipped_line
from dab_mm.commands.ready_detections import READERS, ReadyDetections
from dab_mm.commands.track_files import EXPLAINED, VIDEO, TrackFiles
from dab_mm.commands.track_inputs import find_footage, find_one_footage
from dab_mm.data.frames import Footage, Frame
from dab_mm.data.urls import without_secrets
from dab_mm.errors import InputError
from dab_mm.inference.resizing import Size, size_of
from dab_mm.outputs import Outputs

AnyTracker = ModelTracker | ReadyDetections
_OF_MODELS = ("config", "device", "precision", "short_side", "tile", "runtime")  # not of files


def track(
    given: Sequence[str],
    out: Path,
    video: bool,
    explain: bool,
    frame_rate: float | None,
    checkpoint: str,
    **settings: Any,
) -> Outcome:
    """`settings` are `Tracker`'s. If the run is cut short, the frames so far are kept."""
    find = find_one_footage if Path(checkpoint).suffix.lower() == ".txt" else find_footage
    sources, skipped = find(given)
    Outputs(out).claim()
    tracker = _open_tracker(checkpoint, **settings)
    if explain and not tracker.can_explain:
        raise InputError("--explain needs a TransCenter checkpoint. See dab-mm detect --explain")
    videos = [VIDEO] * video + [EXPLAINED] * explain

    def track_one(source: str) -> Outcome:
        # A stream never shows the same footage twice, so no run replaces an earlier recording.
        origin = source if os.path.lexists(source) else uuid4().hex
        outputs = Outputs(out, "dab-mm track", origin, keep=[checkpoint, *sources])
        footage = tracker.open(source)
        if frame_rate:
            footage = footage.at_rate(frame_rate)
        return _track_footage(tracker, footage, without_secrets(source), outputs, videos)

    outcome = track_one(sources[0]) if len(sources) == 1 else _track_all(sources, track_one, out)
    return outcome._replace(summary=outcome.summary + skipped_line(skipped))


def _open_tracker(checkpoint: str, **settings: Any) -> AnyTracker:
    if Path(checkpoint).suffix.lower() not in READERS:
        return ModelTracker(checkpoint, **settings)
    if settings.get("tile") or settings.get("short_side"):
        raise InputError(f"{checkpoint}: is not a model, which --tile and --short-side are for")
    of_tracker = {name: value for name, value in settings.items() if name not in _OF_MODELS}
    return ReadyDetections(Path(checkpoint), **of_tracker)


def _track_all(sources: Sequence[str], track_one: Callable[[str], Outcome], out: Path) -> Outcome:
    """Whatever one footage raises is kept as a fault, and the others carry on."""
    lines: list[str] = []
    faults: list[BaseException] = []
    counts = dict.fromkeys(["tracked", "tracked with faults", "failed"], 0)
    for source in sources:
        name = without_secrets(source)
        try:
            outcome = track_one(source)
        except KeyboardInterrupt as interrupt:
            outcome = Outcome("", [], [interrupt])
        except Exception as error:
            outcome = Outcome("", [], [fault_of(name, error)])
        faults += outcome.faults
        if outcome.written:
            lines.append(f"{name} -> {outcome.written[0]}. {outcome.summary}")
            counts["tracked with faults" if outcome.faults else "tracked"] += 1
        else:
            lines.append(f"{name}: not tracked.")
            counts["failed"] += 1
        if any(isinstance(fault, KeyboardInterrupt) for fault in outcome.faults):
            break
    written = [out] if len(lines) > counts["failed"] else []
    counts["not begun"] = len(sources) - len(lines)
    totals = "; ".join(f"{count} {fate}" for fate, count in counts.items() if count)
    return Outcome("\n".join([*lines, f"Footage: {totals}."]), written, faults)


def _track_footage(
    tracker: AnyTracker, footage: Footage, source: str, outputs: Outputs, videos: Sequence[str]
) -> Outcome:
    faults: list[BaseException] = []
    tally = _Tally(footage.is_live)

    def results(frames: Iterator[Frame]) -> Iterator[tuple[Frame, Tracks]]:
        """Whatever ends them early goes to `faults`."""
        try:
            with tqdm(frames, footage.name, footage.length, unit="frame", disable=None) as progress:
                yield from tracker.follow(progress, footage)
        except Exception as error:
            faults.append(fault_of(source, error))

    def write(frame: Frame, tracks: Tracks) -> None:
        files.add(frame, tracks)
        tally.add(frame, tracks)

    # A live frame that was fetched ahead would be old by its turn.
    frames = footage.frames if footage.is_live else prefetch(footage.frames)
    with closing(frames), TrackFiles(outputs, footage, tracker, videos) as files:
        try:
            with in_background(write) as write_later:
                for frame, tracks in results(frames):
                    write_later(frame, tracks)
        except KeyboardInterrupt as interrupt:
            faults.append(interrupt)
        if tally.num_frames or not faults:
            uninterrupted(files.save)

    summary = tally.summary()
    if isinstance(tracker, ModelTracker):
        summary += size_lines(tracker.tiling, tally.sizes, "Frames")
    if footage.is_live and not faults:
        summary += "\nThe live footage ended, or its connection was closed."
    if files.written:
        summary += renamed_line(outputs.folder, footage.name, files.stem)
    written = [outputs.folder / name for name in files.written]
    return Outcome(summary, written, [*faults, *files.drawings.faults])


class _Tally:
    def __init__(self, is_live: bool) -> None:
        self.num_frames = self._last_number = 0
        self.sizes: Counter[Size] = Counter()
        self._is_live = is_live
        self._ids = 0  # a bit for each, because a set would grow large on an endless stream
        self._start = self._end = time.perf_counter()

    def add(self, frame: Frame, tracks: Tracks) -> None:
        self.num_frames += 1
        self.sizes[size_of(tracks.image)] += 1
        self._last_number, self._end = frame.number, time.perf_counter()
        for id in tracks.ids.tolist():
            self._ids |= 1 << id

    def summary(self) -> str:
        text = f"Frames: {self.num_frames}."
        if self._is_live:
            text += f" Dropped: {self._last_number - self.num_frames}."
        text += f" Tracks: {self._ids.bit_count()}."
        if self.num_frames:
            text += f" Frames a second: {self.num_frames / (self._end - self._start):.1f}."
        if self.num_frames and not self._ids:
            text += " A lower --score-thr may start some tracks."
        return text
