"""COCO's average precision, from hotcoco."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import hotcoco
import numpy as np
from mmengine.logging import print_log

from dab_mm.data.coco_file import CocoFile

COCO_MAX_DETECTIONS = 100

Figures = dict[str, float]


def announce_cap(truth: CocoFile, max_detections: int) -> None:
    counts = Counter((box["image_id"], box["category_id"]) for box in truth.anns.values())
    print_log(
        f"AP counts at most {max_detections} detections of a class in an image, and the data has "
        f"up to {max(counts.values(), default=0)}. --max-detections sets the cap",
        "current",
    )


def ranks(ids: Iterable[Any]) -> dict[Any, int]:
    """Numbers for ids, which may be text. Their order decides between equal scores."""
    return {id: rank for rank, id in enumerate(sorted(ids, key=lambda id: (type(id) is str, id)))}


def run_coco_eval(truth: CocoFile, found: np.ndarray, caps: Sequence[int], categories: list) -> Any:
    """hotcoco's `COCOeval`, which equals pycocotools'. Each row of `found` is the rank of an image,
    a box as (x, y, w, h), a score, and an index into `categories`.
    """
    images, labels = ranks(truth.imgs), {id: label for label, id in enumerate(categories)}
    boxes = [box for box in truth.anns.values() if box["category_id"] in labels]
    true = hotcoco.COCO.from_arrays(
        images=[dict(id=rank, width=0, height=0) for rank in images.values()],
        categories=[dict(id=label, name=str(label)) for label in labels.values()],
        image_ids=np.array([images[box["image_id"]] for box in boxes], int),
        category_ids=np.array([labels[box["category_id"]] for box in boxes], int),
        boxes=np.array([box["bbox"] for box in boxes], float).reshape(-1, 4),
        area=np.array([box["area"] for box in boxes], float),
        iscrowd=np.array([box["iscrowd"] for box in boxes], int),
    )
    scorer = hotcoco.COCOeval(true, true.load_res(found), "bbox")
    scorer.params.max_dets = list(caps)
    scorer.evaluate()
    scorer.accumulate()
    return scorer


def figures(scorer: Any, names: Sequence[str], cap: int = -1) -> tuple[Figures, dict[str, Figures]]:
    """The overall figures and each class's, as fractions. A class without true boxes has none."""
    precision = scorer.eval["precision"][..., cap]  # [IoU, recall, class, size]
    by_class = {name: _figures(precision[:, :, label]) for label, name in enumerate(names)}
    return _figures(precision), {name: found for name, found in by_class.items() if found}


def _figures(precision: np.ndarray) -> Figures:
    parts = {"AP": precision[..., 0], "AP50": precision[0, ..., 0], "AP75": precision[5, ..., 0]}
    parts |= {f"AP{size}": precision[..., index] for index, size in enumerate("sml", 1)}
    return {name: float(x[x >= 0].mean()) for name, x in parts.items() if (x >= 0).any()}
