"""COCO metrics."""

import shutil
from collections.abc import Sequence
from logging import WARNING
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from mmdet import evaluation
from mmengine.logging import print_log

from dab_mm.data.coco_dataset import MMDetCocoFile
from dab_mm.evaluation.coco_scores import (
    COCO_MAX_DETECTIONS,
    announce_cap,
    figures,
    ranks,
    run_coco_eval,
)
from dab_mm.evaluation.diagnosis import Comparison
from dab_mm.evaluation.joined_detections import count_truth
from dab_mm.evaluation.joining import RESULTS, Account, count_classes
from dab_mm.evaluation.report import account_report, as_report, as_table, remarks
from dab_mm.outputs import Outputs
from dab_mm.registry import METRICS

_NAMES = dict(AP="", AP50="_50", AP75="_75", APs="_s", APm="_m", APl="_l")
_DEFAULT_METRIC = evaluation.CocoMetric()
_SETTINGS = ("metrics", "metric_items", "iou_thrs", "proposal_nums")


@METRICS.register_module()
class CocoMetric(evaluation.CocoMetric):
    """MMDetection's, with the model's classes matched to the file's by name.

    Its usual box metrics come from a faster scorer. With another `max_detections`, for a class
    in an image, than COCO's, only those are reported. `ann_file`, `split` and `val_share` are as
    `CocoFile` takes them. With `classes`, the file's other classes are left out on purpose.
    """

    comparison: Comparison | None = None  # of the latest scoring, in the main process

    def __init__(
        self,
        ann_file: str,
        max_detections: int = COCO_MAX_DETECTIONS,
        split: str | None = None,
        val_share: float = 0,
        classes: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._coco_api = MMDetCocoFile(ann_file, split, val_share)
        self.max_detections = max_detections
        if classes:
            self._coco_api.keep_classes(classes)
        self._true_classes = self._coco_api.class_names  # before the model's own are added

    def compute_metrics(self, results: list[tuple[dict, dict]]) -> dict[str, float]:
        announce_cap(self._coco_api, self.max_detections)
        self.cat_ids = ids = self._coco_api.get_cat_ids(self.dataset_meta["classes"])
        if not self.format_only:
            predictions = [pred for _, pred in results]
            self.comparison = self._compare(predictions)
            if self._has_default_settings() or self._has_another_cap():
                return self._box_metrics(predictions, self.comparison.found)
        # pycocotools reports by ascending id, and the table by class takes labels to do so too.
        self.cat_ids = sorted(ids)
        rank = np.argsort(np.argsort(ids))
        ranked = [(gt, {**pred, "labels": rank[pred["labels"]]}) for gt, pred in results]
        return super().compute_metrics(ranked)

    def results2json(self, results: Sequence[dict], outfile_prefix: str) -> dict[str, str]:
        """MMDetection's files, under another stem if theirs would replace someone else's."""
        prefix = Path(f"{outfile_prefix}.json")  # a prefix may end in a slash
        outputs, wanted = Outputs(prefix.parent, self._coco_api.path), prefix.name[: -len(".json")]
        with TemporaryDirectory() as folder:
            drafts = super().results2json(results, f"{folder}/")
            endings = {kind: Path(draft).name for kind, draft in drafts.items()}
            stem = outputs.free_stem(wanted, *endings.values())
            for ending in set(endings.values()):
                with outputs.writing(stem + ending) as draft:
                    shutil.move(Path(folder, ending), draft)
        files = {kind: str(prefix.with_name(stem + ending)) for kind, ending in endings.items()}
        if stem != wanted:
            taken = f"{outfile_prefix} is taken, so the results are in {files['bbox']}"
            print_log(taken, "current", WARNING)
        return files

    def _compare(self, predictions: list[dict]) -> Comparison:
        images = ranks(self._coco_api.imgs)
        found = np.concatenate([_rows(pred, images[pred["img_id"]]) for pred in predictions])
        account = self._log_account(predictions)
        return Comparison(self._coco_api, found, self.cat_ids, self.max_detections, account)

    def _log_account(self, predictions: list[dict]) -> Account:
        account = Account()
        images = {pred["img_id"] for pred in predictions}
        count_truth(account, self._coco_api, images, self.cat_ids, "not scored")
        labels = np.concatenate([pred["labels"] for pred in predictions]).tolist()
        account.totals[RESULTS] = len(labels)
        joined = [label for label, id in enumerate(self.cat_ids) if id in self._true_classes]
        names = dict(enumerate(self.dataset_meta["classes"]))
        count_classes(account, RESULTS, labels, joined, names, "not scored")
        for remark in remarks(account_report(account)):
            print_log(remark, "current", WARNING)
        return account

    def _has_another_cap(self) -> bool:
        return self.max_detections != COCO_MAX_DETECTIONS

    def _has_default_settings(self) -> bool:
        return all(
            np.array_equal(getattr(self, name), getattr(_DEFAULT_METRIC, name))
            for name in _SETTINGS
        )

    def _box_metrics(self, predictions: list[dict], found: np.ndarray) -> dict[str, float]:
        if self.outfile_prefix:
            self.results2json(predictions, self.outfile_prefix)
        classes = self.dataset_meta["classes"]
        caps = [self.max_detections] if self._has_another_cap() else self.proposal_nums
        scorer = run_coco_eval(self._coco_api, found, caps, self.cat_ids)
        # As in MMDetection, only the overall AP is at the lowest of its caps.
        overall, by_class = figures(scorer, classes)
        overall |= {name: x for name, x in figures(scorer, [], cap=0)[0].items() if name == "AP"}

        metrics = {f"bbox_mAP{s}": round(overall.get(name, -1.0), 3) for name, s in _NAMES.items()}
        in_one_line = " ".join(f"{x:.3f}" for x in metrics.values())
        first, *rest = scorer.summary_lines()
        first = f"{first.split('maxDets')[0]}maxDets={caps[0]} ] = {metrics['bbox_mAP']:.3f}"
        print_log("\n".join(["", first, *rest]), "current")
        print_log(f"bbox_mAP_copypaste: {in_one_line}", "current")
        if self.classwise and overall:
            print_log(f"\n{as_table(as_report(overall, classes=by_class))}", "current")
            for name in classes:
                metrics[f"{name}_precision"] = round(by_class.get(name, {}).get("AP", np.nan), 3)
        return metrics


def _rows(pred: dict, image: int) -> np.ndarray:
    corners = pred["bboxes"].astype(float)
    sizes = corners[:, 2:] - corners[:, :2]
    return np.c_[np.full(len(sizes), image), corners[:, :2], sizes, pred["scores"], pred["labels"]]
