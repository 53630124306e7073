"""Scoring detections, and reporting on their mistakes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dab_mm.data.coco_file import CocoFile
from dab_mm.errors import InputError
from dab_mm.evaluation.coco_scores import announce_cap, figures, run_coco_eval
from dab_mm.evaluation.diagnosis import Comparison, diagnose
from dab_mm.evaluation.joining import Account
from dab_mm.evaluation.report import account_report, as_report
from dab_mm.outputs import Outputs


def score_detections(
    truth: CocoFile,
    subject: str | Path,
    find: Callable[[CocoFile, Account], np.ndarray],
    max_detections: int,
    report_dir: Path | None,
) -> dict[str, Any]:
    """`find` gives the rows of `subject`, a file or a model, as `joined_detections` does.

    A model takes long, so whatever can be refused is refused before `find` is called.
    """
    if not truth.anns:
        raise InputError(f"{truth.path}: has no boxes to score against")
    announce_cap(truth, max_detections)
    account, categories = Account(), sorted(truth.cats)
    if not report_dir:
        scorer = run_coco_eval(truth, find(truth, account), [max_detections], categories)
        overall, by_class = figures(scorer, truth.classes)
        return as_report(overall, classes=by_class) | account_report(account)

    from dab_mm.commands.report import Report  # matplotlib is slow to import

    if all(box["iscrowd"] for box in truth.anns.values()):
        raise InputError(f"{truth.path}: has only crowds, so there is nothing to report on")
    report = Report(Outputs(report_dir, "dab-mm eval", truth.path, subject))
    comparison = Comparison(truth, find(truth, account), categories, max_detections, account)
    diagnosis = diagnose(comparison)
    report.write(diagnosis, subject, truth, truth.image_path)
    return dict(diagnosis.scores, report=str(report.page))
