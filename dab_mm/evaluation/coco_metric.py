"""COCO metrics."""

from typing import Any

import numpy as np
from mmdet import evaluation

from dab_mm.data.coco_file import CocoFile
from dab_mm.registry import METRICS


@METRICS.register_module()
class CocoMetric(evaluation.CocoMetric):
    """MMDetection's, with the model's classes matched to the file's by name."""

    def __init__(self, ann_file: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._coco_api = CocoFile(ann_file)

    def compute_metrics(self, results: list[tuple[dict, dict]]) -> dict[str, float]:
        # pycocotools reports by ascending id, and the table by class takes labels to do so too.
        ids = self._coco_api.get_cat_ids(self.dataset_meta["classes"])
        self.cat_ids = sorted(ids)
        rank = np.argsort(np.argsort(ids))
        ranked = [(gt, {**pred, "labels": rank[pred["labels"]]}) for gt, pred in results]
        return super().compute_metrics(ranked)
