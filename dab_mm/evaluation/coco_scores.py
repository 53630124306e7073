"""COCO's average precision, for a file of detections."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from logging import WARNING
from pathlib import Path, PurePosixPath
from typing import Any

import hotcoco
import numpy as np
from mmengine.logging import print_log

from dab_mm.data.clip import common_name
from dab_mm.data.coco_file import CocoFile
from dab_mm.errors import InputError, some_of

COCO_MAX_DETECTIONS = 100

Figures = dict[str, float]


def score_detections(
    truth_path: Path, results_path: Path, max_detections: int
) -> tuple[Figures, dict[str, Figures]]:
    truth = CocoFile(truth_path)
    if not truth.anns:
        raise InputError(f"{truth_path}: has no boxes to score against")
    announce_cap(truth, max_detections)
    found = _read_detections(results_path, truth)
    return figures(evaluated(truth, found, [max_detections], sorted(truth.cats)), truth.classes)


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


def evaluated(truth: CocoFile, found: np.ndarray, caps: Sequence[int], categories: list) -> Any:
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


def _read_detections(path: Path, truth: CocoFile) -> np.ndarray:
    """As rows. A whole COCO file is joined to the truth by names, a plain list by ids."""
    try:
        contents = json.loads(path.read_bytes())
        records = _joined(contents, path, truth) if isinstance(contents, dict) else contents
        unknown = {
            "images": {record["image_id"] for record in records} - truth.imgs.keys(),
            "categories": {record["category_id"] for record in records} - truth.cats.keys(),
        }
        numbers = np.array([[*record["bbox"], record["score"]] for record in records], float)
        numbers = numbers.reshape(len(records), 5)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not a file of COCO detections: {error!r}") from error
    for kind, ids in unknown.items():
        if ids:
            raise InputError(f"{path}: has {kind} that {truth.path} lacks: {some_of(ids)}")
    if len(faulty := np.flatnonzero(~np.isfinite(numbers).all(1))):
        raise InputError(f"{path}: has numbers that are not finite in record {some_of(faulty + 1)}")
    images, labels = ranks(truth.imgs), ranks(truth.cats)
    return np.c_[
        [images[record["image_id"]] for record in records],
        numbers,
        [labels[record["category_id"]] for record in records],
    ]


def _joined(contents: dict[str, Any], path: Path, truth: CocoFile) -> list[dict]:
    true_ids = {common_name(category["name"]): key for key, category in truth.cats.items()}
    classes = {c["id"]: true_ids.get(common_name(c["name"])) for c in contents["categories"]}
    images = _match_files(contents["images"], truth, path)
    for kind, shared in (("class", set(classes.values()) - {None}), ("file", images)):
        if not shared:
            raise InputError(f"{path} and {truth.path} have no {kind} name in common")
    if missed := len(truth.imgs) - len(images):
        warning = f"{path} lacks {missed} of the images, whose objects count as missed"
        print_log(warning, "current", WARNING)
    return [
        {**record, "image_id": images[record["image_id"]], "category_id": category}
        for record in contents["annotations"]
        if record["image_id"] in images and (category := classes[record["category_id"]]) is not None
    ]


def _match_files(images: list[dict], truth: CocoFile, path: Path) -> dict[Any, Any]:
    """From the results' image ids to the truth's. One name may have more folders than the other."""
    by_name: dict[str, list[tuple[tuple[str, ...], Any]]] = {}
    for image in images:
        parts = _parts(image)
        by_name.setdefault(parts[-1], []).append((parts, image["id"]))
    matches: dict[Any, Any] = {}
    for key, image in truth.imgs.items():
        parts = _parts(image)
        named = by_name.get(parts[-1], [])
        found = [id for other, id in named if other == parts] or [
            id for other, id in named if other[-len(parts) :] == parts[-len(other) :]
        ]
        if len(found) > 1 or (found and found[0] in matches):
            raise InputError(
                f"{path}: can't tell which image is {image['file_name']} of {truth.path}"
            )
        matches |= dict.fromkeys(found, key)
    return matches


def _parts(image: dict) -> tuple[str, ...]:
    return PurePosixPath(image["file_name"].replace("\\", "/")).parts
