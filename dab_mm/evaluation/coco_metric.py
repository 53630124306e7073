"""COCO metrics."""

from typing import Any

import numpy as np
from mmdet import evaluation
from mmengine.logging import print_log

from dab_mm.data.coco_file import CocoFile
from dab_mm.evaluation.coco_scores import announce_cap, score_records
from dab_mm.evaluation.report import as_report, as_table
from dab_mm.registry import METRICS

COCO_MAX_DETECTIONS = 100
_STOCK_NAMES = dict(AP="", AP50="_50", AP75="_75", APs="_s", APm="_m", APl="_l")


@METRICS.register_module()
class CocoMetric(evaluation.CocoMetric):
    """MMDetection's, with the model's classes matched to the file's by name.

    With another `max_detections`, for a class in an image, than COCO's, only boxes are scored.
    """

    def __init__(
        self, ann_file: str, max_detections: int = COCO_MAX_DETECTIONS, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self._coco_api, self.max_detections = CocoFile(ann_file), max_detections

    def compute_metrics(self, results: list[tuple[dict, dict]]) -> dict[str, float]:
        announce_cap(self._coco_api, self.max_detections)
        ids = self._coco_api.get_cat_ids(self.dataset_meta["classes"])
        if self.max_detections != COCO_MAX_DETECTIONS and not self.format_only:
            return self._with_another_cap([pred for _, pred in results], ids)
        # pycocotools reports by ascending id, and the table by class takes labels to do so too.
        self.cat_ids = sorted(ids)
        rank = np.argsort(np.argsort(ids))
        ranked = [(gt, {**pred, "labels": rank[pred["labels"]]}) for gt, pred in results]
        return super().compute_metrics(ranked)

    def _with_another_cap(self, predictions: list[dict], ids: list) -> dict[str, float]:
        """pycocotools' summary, which MMDetection reports, knows only 100."""
        records = [
            dict(
                image_id=pred["img_id"],
                category_id=ids[label],
                bbox=self.xyxy2xywh(box),
                score=score,
            )
            for pred in predictions
            for box, score, label in zip(
                pred["bboxes"], pred["scores"], pred["labels"], strict=True
            )
        ]
        overall, by_class = score_records(self._coco_api, records, self.max_detections, ids)
        print_log(f"\n{as_table(as_report(overall, classes=by_class))}", "current")
        return {f"bbox_mAP{_STOCK_NAMES[name]}": round(x, 3) for name, x in overall.items()}
