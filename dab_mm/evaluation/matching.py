"""Which detections hit a true box, by COCO's rules at one IoU, and how many at each threshold.

Boxes are rows, as in `coco_scores`. G counts the true boxes, and D the detections.
"""

from typing import Any, NamedTuple

import numpy as np

from dab_mm.evaluation.coco_scores import CROWD, LABEL, SCORE, new_scorer
from dab_mm.evaluation.joining import HIT_IOU

_ANY_AREA = [0.0, 1e10]


class Matching(NamedTuple):
    true: np.ndarray  # [G, 8]: without the crowds
    found: np.ndarray  # [D, 7]: without those that lie on a crowd, or are past the cap
    partners: np.ndarray  # [D]: the index of the true box that each hits, or -1

    def above(self, score_thr: float) -> "Matching":
        """The best detections choose first, so dropping the others changes no match."""
        is_kept = self.found[:, SCORE] >= score_thr
        return Matching(self.true, self.found[is_kept], self.partners[is_kept])

    @property
    def is_hit(self) -> np.ndarray:
        return self.partners >= 0

    @property
    def hits(self) -> np.ndarray:
        return self.found[self.is_hit]

    @property
    def false(self) -> np.ndarray:
        return self.found[~self.is_hit]

    @property
    def missed(self) -> np.ndarray:
        return np.delete(self.true, self.partners[self.is_hit], 0)


def match(true: np.ndarray, found: np.ndarray, max_detections: int) -> Matching:
    true = true[np.argsort(true[:, CROWD], kind="stable")]  # so that they can be cut off the end
    scorer = new_scorer(true, found)
    scorer.params.iou_thrs, scorer.params.max_dets = [HIT_IOU], [max_detections]
    scorer.params.area_rng, scorer.params.area_rng_lbl = [_ANY_AREA], ["all"]
    scorer.evaluate()
    outcome = scorer.image_diagnostics(HIT_IOU)

    # The ids of both sides count from 1.
    counted = np.sort(np.fromiter(outcome["dt_status"], int)) - 1
    partners = np.full(len(found), -1)
    for found_id, true_id in outcome["dt_match"].items():
        partners[found_id - 1] = true_id - 1
    return Matching(true[true[:, CROWD] == 0], found[counted], partners[counted])


def confusion_matrix(matching: Matching, num_classes: int) -> np.ndarray:
    """Counts [true class, detected class]. The last column is missed, and the last row false.

    The diagonal holds the hits. A false box that lies on a missed one is a confusion of the two
    classes. A row thus adds up to a class's true boxes, and a column to its detections.
    """
    missed, false = matching.missed, matching.false
    confused = match(_classless(missed), _classless(false), max_detections=max(len(false), 1))

    matrix = np.zeros((num_classes + 1, num_classes + 1), int)
    for true_labels, found_labels in (
        (matching.hits[:, LABEL], matching.hits[:, LABEL]),
        (confused.true[confused.partners[confused.is_hit], -1], confused.hits[:, -1]),
        (confused.missed[:, -1], num_classes),
        (num_classes, confused.false[:, -1]),
    ):
        np.add.at(matrix, (np.asarray(true_labels, int), np.asarray(found_labels, int)), 1)
    return matrix


def _classless(rows: np.ndarray) -> np.ndarray:
    """With the labels moved to a new last column, so that any class can match any other."""
    rows = np.c_[rows, rows[:, LABEL]]
    rows[:, LABEL] = 0
    return rows


class Ranking:
    """Detections by falling score, which give precision and recall at any threshold."""

    def __init__(self, scores: np.ndarray, is_hit: np.ndarray, num_true: int) -> None:
        order = np.argsort(-scores)
        self._scores, self._num_true = scores[order], num_true
        self._hits_among_best = np.r_[0, np.cumsum(is_hit[order])]

    def figures(self, score_thr: float | np.ndarray) -> dict[str, Any]:
        """For the detections of at least this score, or of each of these. Ratios are fractions."""
        kept = np.searchsorted(-self._scores, -score_thr, "right")
        hits = self._hits_among_best[kept]
        return dict(
            precision=hits / np.maximum(kept, 1),
            recall=hits / max(self._num_true, 1),
            F1=2 * hits / np.maximum(kept + self._num_true, 1),
            TP=hits,
            FP=kept - hits,
            FN=self._num_true - hits,
        )

    def best_threshold(self, default: float) -> float:
        """The one with the highest F1, or `default` if nothing is ever hit.

        It lies midway between the last score kept and the first dropped, where other images are
        least likely to fall on its wrong side. It has no more digits than it needs.
        """
        if not self._hits_among_best[-1]:
            return default
        last_kept = float(self._scores[self.figures(self._scores)["F1"].argmax()])
        dropped = self._scores[self._scores < last_kept]
        first_dropped = float(dropped[0]) if len(dropped) else 0.99 * last_kept
        rounded = (round((last_kept + first_dropped) / 2, digits) for digits in range(2, 17))
        return next((x for x in rounded if first_dropped < x <= last_kept), last_kept)
