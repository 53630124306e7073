"""``dab-mm eval``: scoring result files, or a model, against ground truth."""

from functools import partial
from pathlib import Path
from typing import Any

from dab_mm.commands.result_files import detections_file, names_a_model
from dab_mm.commands.score_detections import score_detections
from dab_mm.commands.score_tracks import score_tracks, sequence_files
from dab_mm.data.coco_writer import DETECTIONS_FILE
from dab_mm.data.folders import find_sequence_splits
from dab_mm.data.labels.data_yaml import YAML_SUFFIXES
from dab_mm.data.splits import read_truth
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation.coco_scores import COCO_MAX_DETECTIONS
from dab_mm.evaluation.joined_detections import joined_detections
from dab_mm.evaluation.joining import Account
from dab_mm.evaluation.report import Scores


def evaluate(
    truth: str | Path,
    results: str | Path,
    report: str | Path | None = None,
    max_detections: int = COCO_MAX_DETECTIONS,
    val_share: float | None = None,
    **settings: Any,
) -> Scores:
    """Score detections or tracks, as ``dab-mm eval`` does.

    Args:
        truth: A file or a folder of labels.
        results: A file or a folder, such as ``dab-mm detect`` and ``dab-mm track`` write. Or a
            checkpoint or an ``.onnx`` file, which is run on the truth's images or sequences.
        report: A folder for a page on where detections are wrong. The figures then include
            precision, recall and the best threshold, and ``report`` is the page's path.
        max_detections: So many are counted for a class in an image.
        val_share: The share of the images that training held out, if it had no validation split.
        settings: For a model, those of `Detector`, or of `Tracker` if the truth is of tracks.

    Returns:
        The overall figures in percent, and each part's under ``classes`` and ``sequences``.
        ``partial``, ``left_out`` and ``notes`` say how the two sides were joined.

    Raises:
        InputError: A side can't be read, or the two don't fit.
    """
    if max_detections < 1:
        raise InputError(f"max_detections must be at least 1, not {max_detections}")
    if names_a_model(truth):
        raise InputError(f"{truth}: is a model. Give the ground truth first")
    truth, folder = _existing(truth), None if report is None else Path(report)
    if names_a_model(results):
        from dab_mm.commands.score_model import score_model  # files need none of its imports

        return Scores(
            score_model(truth, str(results), max_detections, val_share, folder, **settings)
        )
    if settings:
        raise InputError(f"{results}: is no model, so it takes no setting for {some_of(settings)}")
    return Scores(score_files(truth, _existing(results), max_detections, val_share, folder))


def score_files(
    truth: Path,
    results: Path,
    max_detections: int = COCO_MAX_DETECTIONS,
    val_share: float | None = None,
    report_dir: Path | None = None,
) -> dict[str, Any]:
    if _are_detections(truth, results):
        file = detections_file(truth, results)
        find = partial(joined_detections, file)
        return score_detections(
            read_truth(truth, val_share), file, find, max_detections, report_dir
        )
    if report_dir:
        raise InputError(f"{results}: a report is made for detections, and not for tracks")
    return score_tracks(truth, results, Account())


def _existing(path: str | Path) -> Path:
    if not Path(path).exists():
        raise InputError(f"{path}: no such file or folder")
    return Path(path)


def _are_detections(truth: Path, results: Path) -> bool:
    if {truth.suffix.lower(), results.suffix.lower()} & {".json", *YAML_SUFFIXES}:
        return True
    if not (results / DETECTIONS_FILE).exists():
        return False
    # Text files in the truth's folder may be YOLO's, so alone they don't show that it has tracks.
    has_tracks = any(results.glob("*.txt")) and not results.samefile(truth)
    is_of_tracks = has_tracks or truth.is_file() or find_sequence_splits(truth)
    return not (is_of_tracks and sequence_files(truth, results))
