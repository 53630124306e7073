"""Tracks, joined to a clip's ground truth by frames and classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dab_mm.data import mot_file
from dab_mm.data.clip import Classes, ClipInfo, require_pixels
from dab_mm.data.mot_file import CLASS_NAMES_ENDING, PERSON
from dab_mm.data.mot_sequences import class_name, numbered_classes
from dab_mm.data.names import match_classes
from dab_mm.errors import InputError, some_of
from dab_mm.evaluation import joining
from dab_mm.evaluation.joining import MIN_AGREEMENT, RESULTS, TRUTH, Account, Boxes
from dab_mm.evaluation.mot_scores import TrackedClip

ANY_CLASS = "any class"
MAX_UNLABELLED_FRAME_SHARE = 1 / 3  # of the results' frames, before and after the truth's
MIN_HIT_SHARE = 0.1  # of the smaller side's boxes, where no name ties the two sides together
MIN_PEOPLE_SHARE = 0.9  # of the hits, if truth that names no classes is to be taken as people


class TrackFile(NamedTuple):
    rows: np.ndarray
    class_names: Mapping[int, str]
    classes: Classes


def read_tracks(path: Path) -> TrackFile:
    """A result file, with the class names that lie beside it."""
    names_path = path.with_name(path.stem + CLASS_NAMES_ENDING)
    names = mot_file.read_class_names(names_path) if names_path.exists() else {}
    rows, has_classes = mot_file.read_rows_and_classes(path, zero_is_a_class=0 in names)
    mot_file.require_unique_ids(rows, path)
    require_pixels(rows["box"], path)
    if len(names) == 1 and not has_classes:
        rows["category"] = next(iter(names))
    used = np.unique(rows["category"]).tolist()
    if not names:
        classes = Classes.NUMBERED if has_classes else Classes.ABSENT
        return TrackFile(rows, {number: class_name(number) for number in used}, classes)
    if unnamed := set(used) - names.keys():
        raise InputError(f"{names_path}: doesn't name the class {some_of(unnamed)} of {path.name}")
    made_up = numbered_classes(names.values()) == names and names.keys() != {PERSON}
    return TrackFile(rows, names, Classes.NUMBERED if made_up else Classes.NAMED)


def join_tracks(
    info: ClipInfo, truth: np.ndarray, results: TrackFile, account: Account, same_name: bool
) -> TrackedClip:
    """`same_name` tells whether the results' file is named after the clip."""
    objects, rows = _objects(truth), results.rows
    account.totals.update({TRUTH: len(objects), RESULTS: len(rows)})
    if not len(rows) or not len(objects):
        account.leave_out(TRUTH, len(objects), "in sequences without results: counted as missed")
        if len(rows) and results.classes is Classes.NAMED:
            by_name = match_classes(results.class_names, info.class_names)
            return TrackedClip(info, truth, in_true_classes(results, by_name, account))
        return _without_classes(info, truth, rows) if len(rows) else TrackedClip(info, truth, rows)

    rows = _in_true_frames(rows, truth, account)
    found = joining.hits(_boxes(rows), _boxes(objects))
    _account_for_frames(rows, truth, account)
    if found.total() < MIN_HIT_SHARE * min(len(rows), len(objects)):
        few = f"{found.total()} of the {len(rows)} tracked boxes lie on a true box"
        if not same_name:
            raise InputError(
                f"only {few}, so it seems to be of another sequence. "
                f"If it is not, name it {info.name}.txt"
            )
        account.note(f"In {info.name}, only {few}. Are the results of that sequence?")
    classes = _join_classes(info, objects, results, found, account)
    if classes is None:
        return _without_classes(info, truth, rows)
    if results.classes is Classes.NAMED:
        searched = objects[_during(objects, rows)]["category"].tolist()
        fate = "counted as missed"
        joining.count_classes(account, TRUTH, searched, classes.values(), info.class_names, fate)
    return TrackedClip(info, truth, in_true_classes(results._replace(rows=rows), classes, account))


def in_true_classes(results: TrackFile, classes: Mapping[int, int], account: Account) -> np.ndarray:
    """The rows of the joined `classes`, under the truth's numbers. The others are counted."""
    numbers = results.rows["category"].tolist()
    joining.count_classes(account, RESULTS, numbers, classes, results.class_names, "not scored")
    rows = results.rows[np.isin(numbers, list(classes))]
    rows["category"] = [classes[number] for number in rows["category"].tolist()]
    return rows


def _in_true_frames(rows: np.ndarray, truth: np.ndarray, account: Account) -> np.ndarray:
    """`rows`, moved by a frame if one side counts from 0 and the other from 1."""
    first, last = rows["frame"][[0, -1]]
    true_first, true_last = truth["frame"][[0, -1]]
    if true_first == 0 and first > 0:
        shift, counts_from_0 = -1, TRUTH
        is_likely = last == true_last + 1
    elif true_first > 0 and (first == 0 or last < true_last):
        shift, counts_from_0 = 1, RESULTS
        is_likely = first == 0 and last != true_last
    else:
        return rows
    moved = rows.copy()
    moved["frame"] += shift
    # A tracker may also start late or stop early, so the boxes have the last word.
    misfit, moved_misfit = _misfit(rows, truth), _misfit(moved, truth)
    if not (moved_misfit <= 2 * misfit if is_likely else 2 * moved_misfit < misfit):
        return rows
    account.note(f"Frames count from 0 in the {counts_from_0} only, and were joined accordingly.")
    return moved


def _misfit(rows: np.ndarray, truth: np.ndarray) -> float:
    ious, _ = joining.best_overlaps(_boxes(rows), _boxes(truth))
    return float((1 - ious).sum().round(6))


def _account_for_frames(rows: np.ndarray, truth: np.ndarray, account: Account) -> None:
    labelled = _during(rows, truth)
    inside, outside = rows[labelled], rows[~labelled]
    unlabelled_share = len(np.unique(outside["frame"])) / len(np.unique(rows["frame"]))
    # Tracks that run on beyond the truth tell a cut from a scene that is empty at its ends.
    is_cut = not len(inside) or np.isin(outside["id"], inside["id"]).any()
    if is_cut and unlabelled_share > MAX_UNLABELLED_FRAME_SHARE:
        spans = ("{} to {}".format(*side["frame"][[0, -1]]) for side in (rows, truth))
        raise InputError(
            "it has frames {}, but the truth has only frames {}. "
            "Give both for the same frames".format(*spans)
        )
    cause = "before or after the truth's frames: counted as false"
    account.leave_out(RESULTS, len(outside), cause)
    cause = "before or after the results' frames: counted as missed"
    account.leave_out(TRUTH, np.sum(~_during(_objects(truth), rows)), cause)


def _join_classes(
    info: ClipInfo, objects: np.ndarray, results: TrackFile, found: Counter, account: Account
) -> dict[int, int] | None:
    """From the results' categories to the truth's, or None to score without classes."""
    true_numbers = np.unique(objects["category"]).tolist()
    if results.classes is info.classes is Classes.NAMED:
        return joining.join_classes(results.class_names, info.class_names)
    if results.classes is Classes.ABSENT:
        if len(true_numbers) == 1:
            if (name := info.class_names[true_numbers[0]]) != class_name(PERSON):
                account.note(f"Scored without classes: the results have none, and count as {name}.")
            return {PERSON: true_numbers[0]}
        account.note("Scored without classes, because the results have none.")
        return None
    if results.classes is Classes.NAMED or info.classes is Classes.ABSENT:
        people = match_classes(results.class_names, info.class_names)
        if people and joining.agreement(found, people) >= MIN_PEOPLE_SHARE:
            return people
        account.note("Scored without classes, because the truth doesn't name its own.")
        return None
    return _join_class_numbers(info, true_numbers, results, found, account)


def _join_class_numbers(
    info: ClipInfo, true_numbers: list[int], results: TrackFile, found: Counter, account: Account
) -> dict[int, int] | None:
    numbers = results.class_names.keys()
    for shift in (0, 1, -1):
        classes = {n: n + shift for n in numbers if n + shift in info.class_names}
        is_possible = {0: True, 1: 0 in numbers, -1: 0 in info.class_names}[shift]
        if classes and is_possible and _is_borne_out(classes, found):
            if shift or info.classes is Classes.NAMED:
                meanings = (f"{n} as {info.class_names[true]}" for n, true in classes.items())
                account.note(f"The results don't name their classes. Read {some_of(meanings)}.")
            return classes
    if len(numbers) == len(true_numbers) == 1:
        account.note("Scored without classes, because the two sides number theirs differently.")
        return None
    if info.classes is Classes.NUMBERED and numbers <= info.class_names.keys():
        account.note("Neither side names its classes, which were joined by number.")
        return {number: number for number in numbers}
    raise InputError(
        f"its class numbers ({some_of(numbers)}) don't mean the truth's "
        f"({some_of(f'{n}: {name}' for n, name in info.class_names.items())}). "
        f'Name them beside it in NAME{CLASS_NAMES_ENDING}, as in {{"1": "car"}}'
    )


def _is_borne_out(classes: Mapping[int, int], found: Counter) -> bool:
    """A common class that agrees must not hide a rare one that never does."""
    hit = {true for _, true in found}
    rightly_hit = {true for ours, true in found if classes.get(ours) == true}
    return hit == rightly_hit and joining.agreement(found, classes) >= MIN_AGREEMENT


def _without_classes(info: ClipInfo, truth: np.ndarray, rows: np.ndarray) -> TrackedClip:
    if info.distractors:  # they have categories of their own, beside the one class
        return TrackedClip(info, truth, _as_one_class(rows))
    info = replace(info, class_names={PERSON: ANY_CLASS})
    return TrackedClip(info, _as_one_class(_objects(truth)), _as_one_class(rows))


def _as_one_class(rows: np.ndarray) -> np.ndarray:
    merged = rows.copy()
    if len(np.unique(rows[["frame", "id"]])) < len(rows):  # each class counts its own ids
        merged["id"] = np.unique(rows[["category", "id"]], return_inverse=True)[1]
    merged["category"] = PERSON
    return merged


def _objects(truth: np.ndarray) -> np.ndarray:
    return truth[truth["score"] != 0]


def _during(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `rows` lie between the first and the last frame of `others`."""
    return (rows["frame"] >= others["frame"][0]) & (rows["frame"] <= others["frame"][-1])


def _boxes(rows: np.ndarray) -> Boxes:
    return Boxes(rows["frame"].tolist(), rows["box"], rows["category"].tolist())
