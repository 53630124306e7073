"""Score and time our tracker beside MMDetection's and those of the `trackers` package.

All run online with their default settings, on the same boxes of people, and are given the frames
and the frame rate if they take them. The peers come with the dev extra, except that MMDetection's
OC-SORT also needs `pip install motmetrics`.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import dab_mm

sys.path.pop(0)  # this folder, in which this file would hide the package of the same name

import cv2
import numpy as np
import supervision
import torch
import trackers
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.footage import open_footage
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips

Found = dict[str, np.ndarray]  # a frame's `bboxes` and `scores`, and perhaps `embeddings`
FIGURES = ("HOTA", "MOTA", "IDF1")


class Stopwatch:
    seconds = 0.0

    def __call__(self, function: Callable, *arguments: object) -> object:
        start = time.process_time()
        result = function(*arguments)
        self.seconds += time.process_time() - start
        return result


class Result(NamedTuple):
    ids: np.ndarray
    corners: np.ndarray


class InMMDetection:
    def __init__(self, frame_rate: float, with_image: bool = False, **config: object) -> None:
        self.tracker, self.frame_rate = MODELS.build(config), frame_rate
        self.with_image = with_image

    def step(self, index: int, found: Found, image: np.ndarray | None, timed: Stopwatch) -> Result:
        pred = InstanceData(**{name: torch.tensor(x).float() for name, x in found.items()})
        pred.labels = torch.zeros(len(pred), dtype=torch.long)
        metainfo = dict(frame_id=index, frame_rate=self.frame_rate)
        metainfo["image"] = image if self.with_image else None
        sample = DetDataSample(pred_instances=pred, metainfo=metainfo)
        tracks = timed(self.tracker.track, sample).numpy()
        return Result(tracks.instances_id, tracks.bboxes)


class InTrackers:
    def __init__(self, kind: type, frame_rate: float) -> None:
        self.tracker = kind(frame_rate=frame_rate)

    def step(self, index: int, found: Found, image: np.ndarray | None, timed: Stopwatch) -> Result:
        labels = np.zeros(len(found["scores"]), int)
        boxes = supervision.Detections(found["bboxes"], confidence=found["scores"], class_id=labels)
        uses_image = getattr(self.tracker, "enable_cmc", False)
        tracks = timed(self.tracker.update, boxes, image if uses_image else None)
        is_confirmed = tracks.tracker_id >= 0
        return Result(tracks.tracker_id[is_confirmed], tracks.xyxy[is_confirmed])


ours = partial(InMMDetection, type="dab_mm.TransCenterTracker")
stock = partial(InMMDetection, motion=dict(type="KalmanFilter"), num_frames_retain=30)
CONTENDERS = {
    "`TransCenterTracker`": partial(ours, with_image=True),
    "`TransCenterTracker`, on the boxes alone": partial(ours, with_appearance=False),
    "MMDetection's `ByteTracker`": partial(stock, type="ByteTracker"),
    "MMDetection's `OCSORTTracker`": partial(stock, type="OCSORTTracker"),
    **{
        f"trackers' `{name}`": partial(InTrackers, getattr(trackers, name))
        for name in trackers.__all__
        if name.endswith("Tracker")
    },
}


def given_detections(sequence: Path) -> list[Found]:
    rows = mot_file.read_rows(sequence / "det/det.txt")
    frames = (mot_file.in_frame(rows, number + 1) for number in range(rows["frame"].max()))
    return [dict(bboxes=mot_file.corners(found), scores=found["score"].copy()) for found in frames]


def detected(sequence: Path, checkpoint: str, cache: Path) -> list[Found]:
    """What `dab-mm track --classes person` gives its tracker. It is computed once."""
    path = cache / f"{sequence.name}.pth"
    if not path.exists():
        tracker = dab_mm.Tracker(checkpoint, classes=["person"])
        frames = [tracker.update(image).frame for image in images(sequence)]
        cache.mkdir(parents=True, exist_ok=True)
        columns = ((frame.corners, frame.scores, frame.embeddings) for frame in frames)
        names = "bboxes", "scores", "embeddings"
        found = [dict(zip(names, map(torch.from_numpy, each), strict=True)) for each in columns]
        torch.save(dict(checkpoint=checkpoint, found=found), path)
    stored = torch.load(path, weights_only=True)
    if stored["checkpoint"] != checkpoint:
        raise SystemExit(f"{path} holds the boxes of {stored['checkpoint']}. Give another --cache")
    return [{name: x.numpy() for name, x in frame.items()} for frame in stored["found"]]


def images(sequence: Path) -> Iterator[np.ndarray | None]:
    if not mot_sequences.has_frames(sequence):
        return repeat(None)
    return (frame.pixels for frame in open_footage(str(sequence)).frames)


def run(build: Callable, sequence: Path, detections: list[Found], timed: Stopwatch) -> TrackedClip:
    tracker, rows = build(mot_sequences.frame_rate(sequence)), []
    for index, (found, image) in enumerate(zip(detections, images(sequence), strict=False)):
        ids, corners = tracker.step(index, found, image, timed)
        rows.append(
            mot_file.result_rows(index + 1, ids, corners, np.ones(len(ids)), mot_file.PERSON)
        )
    truth = mot_sequences.read_truth(sequence / "gt/gt.txt", sequence.name)
    return TrackedClip(*truth, np.concatenate(rows))


def compare_trackers(detections: dict[Path, list[Found]]) -> Iterator[str]:
    columns = [*(f"HOTA, {sequence.name}" for sequence in detections), *FIGURES, "ms a frame"]
    yield f"| Tracker | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"
    for name, build in CONTENDERS.items():
        timed = Stopwatch()
        scores = score_clips([run(build, *each, timed) for each in detections.items()])
        shares = [figures["HOTA"] for figures in scores.by_clip.values()]
        shares += [scores.overall[figure] for figure in FIGURES]
        milliseconds = 1000 * timed.seconds / sum(map(len, detections.values()))
        yield f"| {name} | {' | '.join(f'{100 * x:.1f}' for x in shares)} | {milliseconds:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="MOTChallenge sequences with their truth")
    parser.add_argument("--checkpoint", help="a detector; default: each sequence's det/det.txt")
    parser.add_argument(
        "--cache", type=Path, default=Path("work_dirs/detections"), help="for the detector's boxes"
    )
    options = parser.parse_args()
    detect = partial(detected, checkpoint=options.checkpoint, cache=options.cache)
    read = detect if options.checkpoint else given_detections
    detections = {path: read(path) for path in mot_sequences.find_sequences(options.labels)}
    init_default_scope("mmdet")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for line in compare_trackers(detections):
        print(line, flush=True)
