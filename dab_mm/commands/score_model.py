"""Running a model on the images or the sequences of the ground truth, to score it."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tqdm import tqdm

from dab_mm.apis.detector import Detector
from dab_mm.apis.results import Detections
from dab_mm.commands.outcome import size_lines
from dab_mm.commands.score_detections import score_detections
from dab_mm.commands.score_tracks import score_tracks, scored_sequences
from dab_mm.commands.track import track
from dab_mm.compat import import_trackeval
from dab_mm.data import mot_sequences
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.images import read_image
from dab_mm.data.splits import read_truth
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation.joined_detections import DetectionFile, joined_rows
from dab_mm.evaluation.joining import Account, Boxes, join_classes
from dab_mm.inference.resizing import Size, size_of


def score_model(
    truth: Path,
    model: str,
    max_detections: int,
    val_share: float | None,
    report_dir: Path | None,
    **settings: Any,
) -> dict[str, Any]:
    """`settings` are `Tracker`'s if the truth is of tracks, and else `Detector`'s."""
    truth = _with_its_frames(truth)
    if not (sequences := scored_sequences(truth)):
        labels, find = read_truth(truth, val_share), partial(detected_rows, model, **settings)
        return score_detections(labels, model, find, max_detections, report_dir)
    if report_dir:
        raise InputError(f"{truth}: a report is made for detections, and not for tracks")
    return _track_and_score(truth, sequences, model, **settings)


def detected_rows(model: str, truth: CocoFile, account: Account, **settings: Any) -> np.ndarray:
    """The rows that `joined_detections` would give for a file of the model's detections."""
    detector = Detector(model, **settings)
    names = {label: detector.classes[label] for label in detector.reported_labels}
    try:
        classes = join_classes(names, truth.class_names)
    except InputError as error:
        raise InputError(f"{model} doesn't fit {truth.path}: {error}") from error

    faults: list[InputError] = []
    sizes: Counter[Size] = Counter()
    images, places, columns = {}, [], []
    for image_id, found in _search_images(detector, truth, faults):
        images[image_id] = image_id
        sizes[size_of(found.image)] += 1
        places += [image_id] * len(found)
        columns.append((found.boxes, found.scores, found.labels))
    if not images:
        raise InputError(f"{truth.path}: none of its images can be read: {some_of(faults, 1)}")
    if faults:
        account.note(f"{len(faults)} of the images could not be read, such as {faults[0]}")
    for line in size_lines(detector.tiling, sizes, "Images").strip().splitlines():
        account.note(line)

    corners, scores, labels = map(np.concatenate, zip(*columns, strict=True))
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    results = DetectionFile(Boxes(places, boxes, labels.tolist()), scores, None, names, {})
    return joined_rows(results, images, classes, truth, account)


def _search_images(
    detector: Detector, truth: CocoFile, faults: list[InputError]
) -> Iterator[tuple[Any, Detections]]:
    """Each image's id and detections. One that can't be read goes to `faults`."""
    waiting: deque[Any] = deque()

    def read_all() -> Iterator[np.ndarray]:
        for image_id in tqdm(truth.imgs, unit="image", leave=False, disable=None):
            try:
                image = read_image(truth.image_path(image_id), truth.image_size(image_id))
            except InputError as error:
                faults.append(InputError(str(error)))  # its traceback would keep the pixels
            else:
                waiting.append(image_id)
                yield image

    for found in detector.stream(read_all()):
        yield waiting.popleft(), found


def _with_its_frames(truth: Path) -> Path:
    """A ``gt.txt`` stands for the sequence that it lies in."""
    if truth.suffix.lower() != ".txt" or truth.is_dir():
        return truth
    for folder in reversed(truth.absolute().parents[:2]):
        if mot_sequences.truth_file(folder) == truth.absolute():
            return folder
    raise InputError(f"{truth}: lies in no sequence, so there are no frames to run a model on")


def _track_and_score(
    truth: Path, sequences: list[Path], model: str, **settings: Any
) -> dict[str, Any]:
    """Through the files of ``dab-mm track``, so that the score is the one that those would get."""
    import_trackeval()  # without it, the tracking would be in vain
    account = Account()
    labelled = list(filter(_is_labelled, sequences))
    if not labelled:
        raise InputError(f"{truth}: holds no ground truth, such as NAME/gt/gt.txt")
    if others := [path.name for path in sequences if path not in labelled]:
        account.note(f"There is no ground truth for {some_of(others)}, so that was not tracked.")
    with TemporaryDirectory() as folder:
        sources = list(map(str, labelled))
        outcome = track(sources, Path(folder), False, False, None, model, **settings)
        for fault in outcome.faults:
            if isinstance(fault, KeyboardInterrupt) or not outcome.written:
                raise fault
            account.note(f"Not all frames were tracked: {fault}")
        try:
            return score_tracks(truth, Path(folder), account)
        except InputError as error:
            raise InputError(str(error).replace(folder, f"{model}'s tracks")) from error


def _is_labelled(sequence: Path) -> bool:
    """For a video without labels, this raises an `InputError` that says where to put them."""
    folder = mot_sequences.folder_of(sequence) if sequence.is_file() else sequence
    return mot_sequences.truth_file(folder).exists()
