"""What ``dab-mm export --int8`` takes from a data set: images to calibrate on, and a test."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from dab_mm.commands.model_tracker import ModelTracker
from dab_mm.commands.score_detections import score_detections
from dab_mm.commands.score_model import detected_rows
from dab_mm.data import mot_file
from dab_mm.data.clip import Classes, Clip
from dab_mm.data.coco_clips import has_tracks, read_coco_clips
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.folders import Split, check_sequence_labels, find_sequence_splits, find_splits
from dab_mm.data.frames import Footage, Frame
from dab_mm.data.images import read_image
from dab_mm.data.mot_sequences import read_sequences
from dab_mm.data.reading import reading_once
from dab_mm.data.splits import read_split, read_truth
from dab_mm.errors import InputError
from dab_mm.evaluation.coco_scores import COCO_MAX_DETECTIONS
from dab_mm.evaluation.joined_tracks import TrackFile, join_tracks
from dab_mm.evaluation.joining import Account
from dab_mm.evaluation.mot_scores import score_clips
from dab_mm.evaluation.report import account_report, as_report

MAX_CALIBRATED, MAX_SCORED, MAX_CLIPS = 32, 500, 5

T = TypeVar("T")


class Int8Data(NamedTuple):
    calibration: list[Path]  # none of these images is scored
    score: Callable[[str, str | None], dict[str, Any]]  # of a model and its config
    num_scored: int
    num_scorable: int  # without the cap


def choose_data(data: Path) -> Int8Data:
    """`data` is anything that ``dab-mm train --data`` takes."""
    with reading_once():
        if folders := find_sequence_splits(data.absolute()):
            check_sequence_labels(data)
            return _from_clips(data, folders, read_sequences)
        splits = find_splits(data)
        if has_tracks(read_split(next(iter(splits.values())))):
            return _from_clips(data, splits, lambda split: read_coco_clips(read_split(split)))
        return _from_images(data, splits.get("train"))


def _from_images(data: Path, train: Split | None) -> Int8Data:
    truth = read_truth(data, None if train else 0)
    scorable = {truth.image_path(id): id for id in truth.imgs}
    training = read_split(train) if train else truth
    if unscored := sorted(set(map(training.image_path, training.imgs)) - scorable.keys()):
        calibration = _spread(unscored, MAX_CALIBRATED)
    elif len(scorable) > 1:  # a single set gives up a quarter of its images at most
        calibration = _spread(sorted(scorable), min(max(len(scorable) // 4, 1), MAX_CALIBRATED))
    else:
        raise InputError(f"{data}: needs one image to calibrate on, and another to score")
    ids = [id for path, id in scorable.items() if path not in calibration]
    truth.keep_images(_spread(ids, MAX_SCORED))
    return Int8Data(calibration, partial(_score_images, truth), len(truth.imgs), len(ids))


def _from_clips(data: Path, splits: dict[str, T], read: Callable[[T], list[Clip]]) -> Int8Data:
    """As in training, the two halves of each clip stand in for splits that the data lacks."""
    if {"train", "val"} <= splits.keys():
        training, scorable = read(splits["train"]), read(splits["val"])
    else:
        clips = read(next(iter(splits.values())))
        training = [_excerpt(clip, slice(len(clip.frames) // 2)) for clip in clips]
        scorable = [_excerpt(clip, slice(len(clip.frames) // 2, None)) for clip in clips]
    frames = [Path(image) for clip in training for image in clip.images]
    labelled = [clip for clip in scorable if clip.truth is not None and len(clip.truth)]
    if not labelled:
        raise InputError(f"{data}: has no boxes to score against")
    chosen = _spread(labelled, MAX_CLIPS)
    scored = [_excerpt(clip, slice(MAX_SCORED // len(chosen))) for clip in chosen]
    lengths = (sum(len(clip.frames) for clip in clips) for clips in (scored, labelled))
    return Int8Data(_spread(frames, MAX_CALIBRATED), partial(_score_clips, scored), *lengths)


def _spread(items: Sequence[T], limit: int) -> list[T]:
    """At most `limit` of them, evenly spaced."""
    count = min(len(items), limit)
    return [items[index * len(items) // count] for index in range(count)]


def _excerpt(clip: Clip, span: slice) -> Clip:
    frames, truth = clip.frames[span], clip.truth
    if truth is not None:
        truth = truth[np.isin(truth["frame"], frames)]
    return replace(clip, frames=frames, images=clip.images[span], truth=truth)


def _score_images(truth: CocoFile, model: str, config: str | None) -> dict[str, Any]:
    find = partial(detected_rows, model, config=config)
    return score_detections(truth, model, find, COCO_MAX_DETECTIONS, None)


def _score_clips(clips: list[Clip], model: str, config: str | None) -> dict[str, Any]:
    tracker, account = ModelTracker(model, config=config), Account()
    names = dict(zip(tracker.categories.tolist(), tracker.classes, strict=True))
    joined = []
    for clip in clips:
        assert clip.truth is not None
        tracks = TrackFile(_tracked_rows(tracker, clip), names, Classes.NAMED)
        joined.append(join_tracks(clip.info, clip.truth, tracks, account, same_name=True))
    return as_report(score_clips(joined).overall) | account_report(account)


def _tracked_rows(tracker: ModelTracker, clip: Clip) -> np.ndarray:
    images = tqdm(clip.images, unit="frame", leave=False, disable=None)
    frames = (Frame(n, read_image(image)) for n, image in zip(clip.frames, images, strict=True))
    rows = []
    for frame, tracks in tracker.follow(frames, Footage(clip.info.name, frames, clip.frame_rate)):
        columns = tracks.ids, tracks.boxes, tracks.scores, tracker.categories[tracks.labels]
        rows.append(mot_file.result_rows(frame.number, *columns))
    return np.concatenate(rows)
