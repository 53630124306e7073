"""COCO's average precision, from hotcoco."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import hotcoco
import numpy as np

from dab_mm.data.coco_file import CocoFile
from dab_mm.log import log

COCO_MAX_DETECTIONS = 100
# The columns of a detection: its image's rank, (x, y, w, h), score, and index among the categories.
IMAGE, BOX, SCORE, LABEL = 0, slice(1, 5), 5, 6
AREA, CROWD = 5, 7  # a true box has its area in the score's place, and one column more

Figures = dict[str, float]


def announce_cap(truth: CocoFile, max_detections: int) -> None:
    counts = Counter((box["image_id"], box["category_id"]) for box in truth.anns.values())
    log(
        f"AP counts at most {max_detections} detections of a class in an image, and the data has "
        f"up to {max(counts.values(), default=0)}. --max-detections sets the cap"
    )


def ranks(ids: Iterable[Any]) -> dict[Any, int]:
    """Numbers for ids, which may be text. Their order decides between equal scores."""
    return {id: rank for rank, id in enumerate(sorted(ids, key=lambda id: (type(id) is str, id)))}


def true_rows(truth: CocoFile, categories: list) -> np.ndarray:
    """The true boxes of these categories, [G, 8]."""
    images, labels = ranks(truth.imgs), {id: label for label, id in enumerate(categories)}
    rows = [
        (images[box["image_id"]], *box["bbox"], box["area"], label, box["iscrowd"])
        for box in truth.anns.values()
        if (label := labels.get(box["category_id"])) is not None
    ]
    return np.array(rows, float).reshape(-1, 8)


def new_scorer(true: np.ndarray, found: np.ndarray, num_classes: int = 1) -> Any:
    """hotcoco's `COCOeval`, which equals pycocotools', for at least so many classes."""
    images = np.union1d(true[:, IMAGE], found[:, IMAGE]).astype(int)
    labels = np.union1d(range(num_classes), np.r_[true[:, LABEL], found[:, LABEL]]).astype(int)
    coco = hotcoco.COCO.from_arrays(
        images=[dict(id=rank, width=0, height=0) for rank in images.tolist()],
        categories=[dict(id=label, name=str(label)) for label in labels.tolist()],
        image_ids=true[:, IMAGE].astype(int),
        category_ids=true[:, LABEL].astype(int),
        boxes=true[:, BOX].copy(),
        area=true[:, AREA].copy(),
        iscrowd=true[:, CROWD].astype(int),
    )
    return hotcoco.COCOeval(coco, coco.load_res(found[:, : LABEL + 1].copy()), "bbox")


def run_coco_eval(truth: CocoFile, found: np.ndarray, caps: Sequence[int], categories: list) -> Any:
    """The finished scorer for the detections `found`, [D, 7]."""
    scorer = new_scorer(true_rows(truth, categories), found, len(categories))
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
