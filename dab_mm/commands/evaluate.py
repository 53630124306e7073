"""Scoring result files against ground truth, each given as a file or a folder."""

from dataclasses import replace
from logging import WARNING
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.logging import print_log

from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.clip import benchmark_distractors
from dab_mm.data.folders import find_sequence_splits, find_splits
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation.coco_scores import COCO_MAX_DETECTIONS, score_detections
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips
from dab_mm.evaluation.report import as_report

DETECTIONS_FILE = "detections.json"


def score_files(
    truth: Path, results: Path, max_detections: int = COCO_MAX_DETECTIONS
) -> dict[str, Any]:
    """The overall figures in percent, and each part's under ``classes`` and ``sequences``."""
    for path in (truth, results):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    is_coco = ".json" in (truth.suffix.lower(), results.suffix.lower())
    if is_coco or ((results / DETECTIONS_FILE).exists() and not _sequence_files(truth)):
        if truth.is_dir():
            splits = find_splits(truth)
            truth = (splits.get("val") or splits.get("test") or splits["train"]).annotations
        overall, by_class = score_detections(
            truth, results / DETECTIONS_FILE if results.is_dir() else results, max_detections
        )
        return as_report(overall, classes=by_class)
    scores = score_clips(_tracked_clips(truth, results))
    if not scores.overall:
        raise InputError(f"{truth}: has no boxes to score against")
    return as_report(scores.overall, sequences=scores.by_clip, classes=scores.by_class)


def _sequence_files(truth: Path) -> dict[str, Path]:
    if truth.is_file():
        in_sequence = truth.absolute().parent.name == "gt"
        return {truth.absolute().parents[1].name if in_sequence else truth.stem: truth}
    splits = find_sequence_splits(truth.absolute())
    if folder := splits.get("val") or splits.get("train"):
        files = {path.name: path / "gt/gt.txt" for path in mot_sequences.find_sequences(folder)}
        return {name: path for name, path in files.items() if path.exists()}
    return {path.stem: path for path in sorted(truth.glob("[!.]*.txt"))}


def _tracked_clips(truth: Path, results: Path) -> list[TrackedClip]:
    truths = _sequence_files(truth)
    if not truths:
        raise InputError(f"{truth}: holds no ground truth, such as NAME/gt/gt.txt or NAME.txt")
    if results.is_dir():
        files = {name: results / f"{name}.txt" for name in truths}
    else:
        if len(truths) == 1 and (name := next(iter(truths))) != results.stem:
            # Whichever of the two names is a benchmark's tells which distractors there are.
            truths = {name if benchmark_distractors(name) else results.stem: truths[name]}
        files = {name: results for name in truths if len(truths) == 1 or name == results.stem}
    if not any(path.exists() for path in files.values()):
        raise InputError(f"{results}: has no results for the sequences {some_of(truths)}")

    clips = []
    for name, path in files.items():
        if not path.exists():
            warning = f"There is no {path}, so that sequence's objects count as missed"
            print_log(warning, "current", WARNING)
        rows = mot_file.read_rows(path) if path.exists() else mot_file.new_rows()
        mot_file.require_unique_ids(rows, path)
        info, true_rows = mot_sequences.read_truth(truths[name], name)
        assert true_rows is not None
        clips.append(TrackedClip(info, true_rows, rows))
    # A class that one sequence lacks is still a false positive there.
    names = {n: name for clip in clips for n, name in clip.info.class_names.items()}
    for clip in clips:
        if len(names) == 1 and np.all(clip.results["category"] == mot_file.PERSON):
            clip.results["category"] = next(iter(names))  # such files have no class column
    return [clip._replace(info=replace(clip.info, class_names=names)) for clip in clips]
