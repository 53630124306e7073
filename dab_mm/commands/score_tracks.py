"""Scoring files of tracks, each against the ground truth of its sequence."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from dab_mm.commands.result_files import only_version
from dab_mm.data import mot_file, mot_sequences
from dab_mm.data.clip import Classes, ClipInfo, benchmark_distractors
from dab_mm.data.folders import check_sequence_labels, find_sequence_splits
from dab_mm.data.labelled_videos import videos_for
from dab_mm.data.names import match_classes, match_files
from dab_mm.data.video import is_video
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation.joined_tracks import TrackFile, join_tracks, read_tracks
from dab_mm.evaluation.joining import RESULTS, Account
from dab_mm.evaluation.mot_scores import TrackedClip, score_clips
from dab_mm.evaluation.report import account_report, as_report


def score_tracks(truth: Path, results: Path, account: Account) -> dict[str, Any]:
    scores = score_clips(_tracked_clips(truth, results, account))
    if not scores.overall or not scores.overall["TP"] + scores.overall["FN"]:
        raise InputError(f"{truth}: has no boxes to score against")
    report = as_report(scores.overall, sequences=scores.by_clip, classes=scores.by_class)
    return report | account_report(account)


def scored_sequences(truth: Path) -> list[Path]:
    """Those of a folder's validation split, or else of its training split, or itself."""
    splits = find_sequence_splits(truth.absolute())
    folder = splits.get("val") or splits.get("train")
    return mot_sequences.find_sequences(folder) if folder else []


def sequence_files(truth: Path, results: Path) -> dict[str, Path]:
    """The file of ground truth for each sequence, under the name that the results use."""
    if is_video(truth):
        return {truth.stem: mot_sequences.truth_file(mot_sequences.folder_of(truth))}
    if truth.is_file():
        in_sequence = truth.absolute().parent.name == "gt"
        return {truth.absolute().parents[1].name if in_sequence else truth.stem: truth}
    if sequences := scored_sequences(truth):
        named = _named_as_in(results, sequences)
        files = {name: mot_sequences.truth_file(path) for name, path in named.items()}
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
    truths = sequence_files(truth, results)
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
    return {name: only_version(path, files.values()) for name, path in files.items()}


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
