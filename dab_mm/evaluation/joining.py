"""The rule for joining results to ground truth, for boxes and for tracks.

Files and classes are joined by name. Where results have only numbers, a reading of them must be
borne out by the boxes. What finds no partner is counted, and sides that don't fit are refused.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask

from dab_mm.data.names import match_classes, match_files
from dab_mm.errors import InputError, some_of

TRUTH, RESULTS = "truth", "results"
HIT_IOU = 0.5
MIN_AGREEMENT = 2 / 3  # of the results that hit a true box, the share that must have its class


@dataclass
class Account:
    """How the two sides were joined, and how many boxes of each found no partner."""

    totals: Counter[str] = field(default_factory=Counter)  # by side
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)  # by side and cause
    notes: list[str] = field(default_factory=list)

    def leave_out(self, side: str, count: int | np.integer, cause: str) -> None:
        if count:
            self.left_out[side, cause] += int(count)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @property
    def is_partial(self) -> bool:
        """Whether half or more of either side's boxes found no partner."""
        by_side: Counter[str] = Counter()
        for (side, _), count in self.left_out.items():
            by_side[side] += count
        return any(2 * count >= self.totals[side] for side, count in by_side.items())


class Boxes(NamedTuple):
    places: Sequence | np.ndarray  # each box's image or frame
    boxes: np.ndarray  # left, top, width, height
    classes: Sequence | np.ndarray


def join_files(results: Mapping[Any, str], truth: Mapping[Any, str]) -> dict:
    """From the results' image ids to the truth's."""
    return _require_some(match_files(results, truth), "file", results, truth)


def join_classes(results: Mapping[Any, str], truth: Mapping[Any, str]) -> dict:
    """From the results' class ids to the truth's."""
    return _require_some(match_classes(results, truth), "class", results, truth)


def _require_some(pairs: dict, kind: str, results: Mapping, truth: Mapping) -> dict:
    if not pairs:
        raise InputError(
            f"they have no {kind} name in common. The results have "
            f"{some_of(results.values()) or 'none'}; the truth has {some_of(truth.values())}"
        )
    return pairs


def count_classes(
    account: Account, side: str, classes: Iterable, joined: Iterable, names: Mapping, fate: str
) -> None:
    """Count the boxes of `side` whose `classes` are not among the `joined` ones."""
    counts = Counter(classes)
    for key in joined:
        del counts[key]
    lacking = some_of(names.get(key, f"class {key}") for key, _ in counts.most_common())
    other = "the truth lacks" if side == RESULTS else "the results lack"
    account.leave_out(side, counts.total(), f"of classes that {other} ({lacking}): {fate}")


def best_overlaps(results: Boxes, truth: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """For each result, its highest IoU with a true box in its place, and that box's index."""
    ious, nearest = np.zeros(len(results.boxes)), np.zeros(len(results.boxes), int)
    true_indexes = _by_place(truth)
    for place, found in _by_place(results).items():
        if true := true_indexes.get(place):
            table = mask.iou(results.boxes[found], truth.boxes[true], [0] * len(true))
            ious[found], nearest[found] = table.max(1), np.array(true)[table.argmax(1)]
    return ious, nearest


def hits(results: Boxes, truth: Boxes) -> Counter[tuple[Any, Any]]:
    """How many results lie on a true box, by their class and that box's."""
    ious, nearest = best_overlaps(results, truth)
    on_truth = np.flatnonzero(ious >= HIT_IOU).tolist()
    return Counter((results.classes[n], truth.classes[nearest[n]]) for n in on_truth)


def agreement(found: Counter[tuple[Any, Any]], classes: Mapping) -> float:
    """The share of `hits` that have the right class, if the results' numbers mean `classes`."""
    right = sum(count for (ours, true), count in found.items() if classes.get(ours) == true)
    return right / found.total() if found else 1.0


def _by_place(boxes: Boxes) -> dict[Any, list[int]]:
    indexes = defaultdict(list)
    for index, place in enumerate(boxes.places):
        indexes[place].append(index)
    return indexes
