"""Where a detector is wrong: its best thresholds, its curves, its confusions and worst images."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dab_mm.data.coco_file import CocoFile
from dab_mm.evaluation.coco_scores import (
    CROWD,
    IMAGE,
    LABEL,
    SCORE,
    figures,
    ranks,
    run_coco_eval,
    true_rows,
)
from dab_mm.evaluation.joining import Account
from dab_mm.evaluation.matching import Matching, Ranking, confusion_matrix, match
from dab_mm.evaluation.report import Scores, account_report, as_report

THRESHOLD_WITHOUT_HITS = 0.3  # every threshold then has an F1 of 0
CURVE_POINTS = 101  # as many as COCO has recalls

Curves = dict[str, np.ndarray]


class Comparison(NamedTuple):
    """Detections that are joined to the truth, as `run_coco_eval` takes them."""

    truth: CocoFile
    found: np.ndarray
    categories: list
    max_detections: int
    account: Account

    @property
    def has_objects(self) -> bool:
        """Without a true box that is no crowd, there is nothing to diagnose."""
        return not true_rows(self.truth, self.categories)[:, CROWD].all()


class FaultyImage(NamedTuple):
    id: Any  # in the truth
    rank: int  # in the rows of boxes
    file_name: str
    num_missed: int
    num_false: int


@dataclass(frozen=True)
class Diagnosis:
    scores: Scores
    classes: list[str]
    thresholds: np.ndarray  # at which the curves have `precision`, `recall` and `F1`
    curves: Curves  # `precision_by_recall` is COCO's, for recalls from 0 to 1
    class_curves: dict[int, Curves]  # by label, for the classes that have true boxes
    # These three are at the overall threshold.
    matching: Matching
    confusion: np.ndarray
    faulty_images: list[FaultyImage]  # the worst first


def diagnose(comparison: Comparison) -> Diagnosis:
    truth, found, categories, max_detections, account = comparison
    classes = [str(truth.cats[id]["name"]) for id in categories]
    scorer = run_coco_eval(truth, found, [max_detections], categories)
    overall_ap, class_ap = figures(scorer, classes)
    precision_by_recall = scorer.eval["precision"][0, :, :, 0, -1].T  # [class, recall], at IoU 0.5

    matching = match(true_rows(truth, categories), found, max_detections)
    overall = Ranking(matching.found[:, SCORE], matching.is_hit, len(matching.true))
    by_class = _class_rankings(matching, len(classes))
    score_thr = overall.best_threshold(THRESHOLD_WITHOUT_HITS)
    class_figures = {
        classes[label]: class_ap[classes[label]] | _at_its_best(ranking, score_thr)
        for label, ranking in by_class.items()
    }
    report = as_report(overall_ap | _at_its_best(overall, score_thr), classes=class_figures)

    ends = np.r_[0, score_thr, found[:, SCORE]]
    thresholds = np.linspace(ends.min(), ends.max(), CURVE_POINTS)
    kept = matching.above(score_thr)
    return Diagnosis(
        scores=Scores(report | account_report(account)),
        classes=classes,
        thresholds=thresholds,
        curves=_curves(overall, thresholds, precision_by_recall[list(by_class)].mean(0)),
        class_curves={
            label: _curves(ranking, thresholds, precision_by_recall[label])
            for label, ranking in by_class.items()
        },
        matching=kept,
        confusion=confusion_matrix(kept, len(classes)),
        faulty_images=_faulty_images(kept, truth),
    )


def _class_rankings(matching: Matching, num_classes: int) -> dict[int, Ranking]:
    """By label, for the classes that have true boxes."""
    order = np.argsort(matching.found[:, LABEL])
    groups = np.split(order, _counts(matching.found, LABEL, num_classes).cumsum()[:-1])
    scores, is_hit = matching.found[:, SCORE], matching.is_hit
    return {
        label: Ranking(scores[groups[label]], is_hit[groups[label]], num_true)
        for label, num_true in enumerate(_counts(matching.true, LABEL, num_classes).tolist())
        if num_true
    }


def _at_its_best(ranking: Ranking, default_thr: float) -> dict[str, float]:
    threshold = ranking.best_threshold(default_thr)
    found = {name: x.item() for name, x in ranking.figures(threshold).items()}
    return found | dict(threshold=threshold)


def _curves(ranking: Ranking, thresholds: np.ndarray, precision_by_recall: np.ndarray) -> Curves:
    found = ranking.figures(thresholds)
    curves = {name: found[name] for name in ("precision", "recall", "F1")}
    return curves | dict(precision_by_recall=precision_by_recall)


def _faulty_images(matching: Matching, truth: CocoFile) -> list[FaultyImage]:
    missed = _counts(matching.missed, IMAGE, len(truth.imgs)).tolist()
    false = _counts(matching.false, IMAGE, len(truth.imgs)).tolist()
    images = [
        FaultyImage(id, rank, truth.imgs[id]["file_name"], missed[rank], false[rank])
        for id, rank in ranks(truth.imgs).items()
        if missed[rank] or false[rank]
    ]
    return sorted(images, key=lambda image: -image.num_missed - image.num_false)


def _counts(rows: np.ndarray, column: int, num_values: int) -> np.ndarray:
    return np.bincount(rows[:, column].astype(int), minlength=num_values)
