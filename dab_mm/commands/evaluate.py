"""Scoring result files against ground truth, each given as a file or a folder."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.clip import Classes, ClipInfo, benchmark_distractors
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.coco_writer import DETECTIONS_FILE
from dab_mm.data.folders import check_sequence_labels, find_sequence_splits
from dab_mm.data.labelled_videos import videos_for
from dab_mm.data.labels.data_yaml import YAML_SUFFIXES
from dab_mm.data.names import match_classes, match_files
from dab_mm.data.splits import read_truth
from dab_mm.data.video import is_video
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation.coco_scores import (
    COCO_MAX_DETECTIONS,
    announce_cap,
    figures,
    run_coco_eval,
)
from dab_mm.evaluation.diagnosis import Comparison, diagnose
from dab_mm.evaluation.joined_detections import joined_detections
from dab_mm.evaluation.joined_tracks import TrackFile, join_tracks, read_tracks
from dab_mm.evaluation.joining import RESULTS, Account
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips
from dab_mm.evaluation.report import Scores, account_report, as_report
from dab_mm.outputs import Outputs


def evaluate(
    truth: str | Path,
    results: str | Path,
    report: str | Path | None = None,
    max_detections: int = COCO_MAX_DETECTIONS,
    val_share: float | None = None,
) -> Scores:
    """Score detections or tracks, as ``dab-mm eval`` does.

    Args:
        truth: A file or a folder of labels.
        results: A file or a folder, such as ``dab-mm detect`` and ``dab-mm track`` write.
        report: A folder for a page on where detections are wrong. The figures then include
            precision, recall and the best threshold, and ``report`` is the page's path.
        max_detections: So many are counted for a class in an image.
        val_share: The share of the images that training held out, if it had no validation split.

    Returns:
        The overall figures in percent, and each part's under ``classes`` and ``sequences``.
        ``partial``, ``left_out`` and ``notes`` say how the two sides were joined.

    Raises:
        InputError: A side can't be read, or the two don't fit.
    """
    if max_detections < 1:
        raise InputError(f"max_detections must be at least 1, not {max_detections}")
    folder = None if report is None else Path(report)
    return Scores(score_files(Path(truth), Path(results), max_detections, val_share, folder))


def score_files(
    truth: Path,
    results: Path,
    max_detections: int = COCO_MAX_DETECTIONS,
    val_share: float | None = None,
    report_dir: Path | None = None,
) -> dict[str, Any]:
    for path in (truth, results):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    if _are_detections(truth, results):
        has_own = (results / DETECTIONS_FILE).exists() or results.name == DETECTIONS_FILE
        if (truth / DETECTIONS_FILE).exists() and not has_own:
            raise InputError(f"{truth}: holds results. Give the ground truth first")
        if results.is_dir() and not (results / DETECTIONS_FILE).exists():
            raise InputError(f"{results}: has no {DETECTIONS_FILE} to score against {truth}")
        if results.is_dir():
            results = _only_version(results / DETECTIONS_FILE)
        return _score_detections(read_truth(truth, val_share), results, max_detections, report_dir)
    if report_dir:
        raise InputError(f"{results}: a report is made for detections, and not for tracks")
    account = Account()
    scores = score_clips(_tracked_clips(truth, results, account))
    if not scores.overall or not scores.overall["TP"] + scores.overall["FN"]:
        raise InputError(f"{truth}: has no boxes to score against")
    report = as_report(scores.overall, sequences=scores.by_clip, classes=scores.by_class)
    return report | account_report(account)


def _are_detections(truth: Path, results: Path) -> bool:
    if {truth.suffix.lower(), results.suffix.lower()} & {".json", *YAML_SUFFIXES}:
        return True
    if not (results / DETECTIONS_FILE).exists():
        return False
    # Text files in the truth's folder may be YOLO's, so alone they don't show that it has tracks.
    has_tracks = any(results.glob("*.txt")) and not results.samefile(truth)
    is_of_tracks = has_tracks or truth.is_file() or find_sequence_splits(truth)
    return not (is_of_tracks and _sequence_files(truth, results))


def _score_detections(
    truth: CocoFile, results: Path, max_detections: int, report_dir: Path | None
) -> dict[str, Any]:
    if not truth.anns:
        raise InputError(f"{truth.path}: has no boxes to score against")
    announce_cap(truth, max_detections)
    account = Account()
    found = joined_detections(results, truth, account)
    if report_dir:
        comparison = Comparison(truth, found, sorted(truth.cats), max_detections, account)
        return _write_report(comparison, results, report_dir)
    scorer = run_coco_eval(truth, found, [max_detections], sorted(truth.cats))
    overall, by_class = figures(scorer, truth.classes)
    return as_report(overall, classes=by_class) | account_report(account)


def _write_report(comparison: Comparison, results: Path, folder: Path) -> dict[str, Any]:
    from dab_mm.commands.report import Report  # matplotlib is slow to import

    truth = comparison.truth
    if not comparison.has_objects:
        raise InputError(f"{truth.path}: has only crowds, so there is nothing to report on")
    report = Report(Outputs(folder, "dab-mm eval", truth.path, results))
    diagnosis = diagnose(comparison)
    report.write(diagnosis, results, truth, truth.image_path)
    return dict(diagnosis.scores, report=str(report.page))


def _sequence_files(truth: Path, results: Path) -> dict[str, Path]:
    if is_video(truth):
        return {truth.stem: mot_sequences.truth_file(mot_sequences.folder_of(truth))}
    if truth.is_file():
        in_sequence = truth.absolute().parent.name == "gt"
        return {truth.absolute().parents[1].name if in_sequence else truth.stem: truth}
    splits = find_sequence_splits(truth.absolute())
    if folder := splits.get("val") or splits.get("train"):
        sequences = _named_as_in(results, mot_sequences.find_sequences(folder))
        files = {name: mot_sequences.truth_file(path) for name, path in sequences.items()}
        return {name: path for name, path in files.items() if path.exists()}
    return {path.stem: path for path in sorted(truth.glob("[!.]*.txt"))}


def _named_as_in(results: Path, sequences: list[Path]) -> dict[str, Path]:
    """Results are named after a sequence's folder, or after its video if that was tracked."""
    stems = {path.stem for path in (results.glob("*.txt") if results.is_dir() else [results])}
    named = {}
    for path in sequences:
        files = videos_for(path) or [mot_sequences.truth_file(path)]
        names = [path.name, *(file.stem for file in files)]
        named[next((name for name in names if name in stems), path.name)] = path
    are_distinct = len(named) == len(sequences)
    return named if are_distinct else {path.name: path for path in sequences}


def _tracked_clips(truth: Path, results: Path, account: Account) -> list[TrackedClip]:
    truths = _sequence_files(truth, results)
    if not truths:
        check_sequence_labels(truth)
        raise InputError(f"{truth}: holds no ground truth, such as NAME/gt/gt.txt or NAME.txt")
    if results.is_dir():
        files = _result_files(results, truths, account)
        same_name = True
    else:
        name, same_name = _sequence_of(results, truths)
        if len(truths) > 1:
            account.note(f"Only {name} of the truth's {len(truths)} sequences was scored.")
        # Whichever of the two names is a benchmark's tells which distractors there are.
        is_telling = benchmark_distractors(results.stem) and not benchmark_distractors(name)
        truths = {results.stem if is_telling else name: truths[name]}
        files = dict.fromkeys(truths, results)

    labelled = {name: mot_sequences.read_truth(path, name) for name, path in truths.items()}
    infos = [info for info, _ in labelled.values()]
    nothing = TrackFile(mot_file.new_rows(), {}, Classes.ABSENT)
    clips = []
    for name, (info, true_rows) in labelled.items():
        assert true_rows is not None
        tracks = read_tracks(files[name]) if name in files else nothing
        info = _with_classes_of(infos, info)
        try:
            clips.append(join_tracks(info, true_rows, tracks, account, same_name))
        except InputError as error:
            raise InputError(f"{files[name]} doesn't fit {truths[name]}: {error}") from error
    return clips


def _result_files(folder: Path, names: Collection[str], account: Account) -> dict[str, Path]:
    """The file of each sequence that has one."""
    present = {path: path.name for path in sorted(folder.glob("[!.]*.[tT][xX][tT]"))}
    files = match_files({name: f"{name}.txt" for name in names}, present)
    if not files:
        raise InputError(f"{folder}: has no results for the sequences {some_of(names)}")
    if missing := [name for name in names if name not in files]:
        account.note(f"There is no result file for {some_of(missing)}.")
    others = [path for path in present if path not in files.values()]
    cause = f"in files of no true sequence ({some_of(path.name for path in others)}): not scored"
    for path in others:
        try:
            count = len(mot_file.read_rows(path))
        except InputError:
            account.note(f"{path.name} is no result file, and was passed over.")
        else:
            account.totals[RESULTS] += count
            account.leave_out(RESULTS, count, cause)
    return {name: _only_version(path, files.values()) for name, path in files.items()}


def _only_version(path: Path, unrelated: Collection[Path] = ()) -> Path:
    """`path`, unless a later run, finding that name taken, may have written ``NAME_2`` instead."""
    pattern = re.compile(rf"{re.escape(path.stem)}_[1-9]\d*{re.escape(path.suffix)}")
    similar = (other for other in path.parent.iterdir() if pattern.fullmatch(other.name))
    if versions := sorted(other.name for other in similar if other not in unrelated):
        raise InputError(
            f"{path.parent}: the results may be {path.name} or {some_of(versions)}. "
            "Give the file to score, or move the others away"
        )
    return path


def _sequence_of(results: Path, truths: dict[str, Path]) -> tuple[str, bool]:
    """The sequence that one file of results is for, and whether the file is named after it."""
    files = {name: f"{name}.txt" for name in truths}
    for stem in (results.stem, re.sub(r"_\d+$", "", results.stem)):
        if named := match_files({results: f"{stem}.txt"}, files):
            return named[results], stem == results.stem
    if len(truths) > 1:
        raise InputError(f"{results}: has no results for the sequences {some_of(truths)}")
    ((name, path),) = truths.items()
    benchmark_numbers = set(re.findall(r"\bMOT\d\d-(\d+)", f"{name} {results.stem}"))
    in_sequence = path.absolute().parent.name == "gt"
    is_neighbour = in_sequence and (path.absolute().parents[2] / results.stem / "gt").is_dir()
    if is_neighbour or len(benchmark_numbers) > 1:
        raise InputError(f"{results}: is named after another sequence than {name}")
    return name, False


def _with_classes_of(infos: list[ClipInfo], info: ClipInfo) -> ClipInfo:
    """A class that one sequence lacks is still a false positive there."""
    if info.distractors:
        return info
    names = dict(info.class_names)
    for other in infos:
        known = match_classes(other.class_names, names)
        for number, name in other.class_names.items():
            if number not in known:
                names[max(names) + 1 if number in names else number] = name
    return replace(info, class_names=names)
