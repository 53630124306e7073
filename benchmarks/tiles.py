"""AP and time on a 4000x3000 sheet of labelled images: our tiles, and supervision's slicer.

    python benchmarks/tiles.py CHECKPOINT ANNOTATIONS.json IMAGE_FOLDER

The slicer runs around the same detector, at its defaults and with our tile's size. At that size it
gets each of a few overlaps and ways to merge, and the best AP of each overlap is shown.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import hotcoco
import numpy as np
import supervision as sv

from dab_mm import Detector

WIDTH, HEIGHT, GREY = 4000, 3000, 114
MAX_INDENT, MAX_GAP = 100, 20  # drawn at random, so that no image lines up with the tiles
SLICER_SIDE = 640  # its default
OVERLAPS = (1 / 8, 1 / 4)  # of a tile's sides
MERGES = list(
    product(
        (sv.OverlapFilter.NON_MAX_SUPPRESSION, sv.OverlapFilter.NON_MAX_MERGE),
        (sv.OverlapMetric.IOU, sv.OverlapMetric.IOS),
        (0.5, 0.7),
    )
)

Search = Callable[[np.ndarray], sv.Detections]


def make_sheet(coco: dict[str, Any], folder: Path, seed: int) -> tuple[np.ndarray, list[dict]]:
    """Rows of images at their own size, and their annotations in the sheet's pixels."""
    draw = random.Random(seed)
    sheet, annotations = np.full((HEIGHT, WIDTH, 3), GREY, np.uint8), []
    left, top = draw.randrange(MAX_INDENT), draw.randrange(MAX_GAP)
    bottom = top
    for image in draw.sample(coco["images"], len(coco["images"])):
        width, height = image["width"], image["height"]
        if left + width > WIDTH:
            left, top = draw.randrange(MAX_INDENT), bottom + draw.randrange(MAX_GAP)
        if left + width > WIDTH or top + height > HEIGHT:
            continue
        sheet[top : top + height, left : left + width] = cv2.imread(folder / image["file_name"])
        for box in coco["annotations"]:
            if box["image_id"] == image["id"]:
                bbox = np.add(box["bbox"], [left, top, 0, 0]).tolist()
                annotations.append(box | dict(image_id=1, bbox=bbox, segmentation=[]))
        left, bottom = left + width + draw.randrange(MAX_GAP), max(bottom, top + height)
    return sheet, annotations


def score(truth: dict[str, Any], found: sv.Detections) -> tuple[float, float]:
    """AP and AP50, with no limit on the number of detections."""
    ids = {category["name"]: category["id"] for category in truth["categories"]}
    categories = [ids.get(name, -1) for name in found["class_name"]]
    boxes = sv.xyxy_to_xywh(found.xyxy)
    rows = np.column_stack([np.ones(len(found)), boxes, found.confidence, categories])
    coco = hotcoco.COCO(truth)
    scorer = hotcoco.COCOeval(coco, coco.load_res(rows[rows[:, -1] >= 0]), "bbox")
    scorer.params.max_dets = [len(found)]
    scorer.evaluate()
    scorer.accumulate()
    precision = np.ma.masked_less(scorer.eval["precision"][..., 0, 0], 0)  # [IoU, recall, class]
    return 100 * precision.mean(), 100 * precision[0].mean()


def as_search(detector: Detector) -> Search:
    return lambda image: detector(image).to_supervision()


def best_slicer(search: Search, sheet: np.ndarray, truth: dict, **grid: Any) -> tuple[str, Search]:
    """The slicer whose way to merge has the highest AP on this very sheet."""
    found = sv.InferenceSlicer(search, overlap_filter="keep_all", **grid)(sheet)

    def merged_ap(merge: tuple) -> float:
        kind, metric, threshold = merge
        merged = found.with_nmm if kind is sv.OverlapFilter.NON_MAX_MERGE else found.with_nms
        return score(truth, merged(threshold, overlap_metric=metric))[0]

    kind, metric, threshold = max(MERGES, key=merged_ap)
    settings = dict(overlap_filter=kind, overlap_metric=metric, iou_threshold=threshold)
    name = f"{kind.value} at {metric.value} {threshold}"
    return name, sv.InferenceSlicer(search, **grid, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="or an exported .onnx file")
    parser.add_argument("annotations", type=Path, help="a COCO file")
    parser.add_argument("images", type=Path, help="the folder of its images")
    parser.add_argument("--seed", type=int, default=0, help="of the sheet's layout")
    parser.add_argument("--repeats", type=int, default=3, help="the shortest time is shown")
    parser.add_argument("--overlaps", type=float, nargs="*", default=OVERLAPS)
    options = parser.parse_args()

    coco = json.loads(options.annotations.read_text())
    sheet, annotations = make_sheet(coco, options.images, options.seed)
    images = [dict(id=1, width=WIDTH, height=HEIGHT)]
    truth = dict(images=images, annotations=annotations, categories=coco["categories"])
    tiled = Detector(options.checkpoint, tile=True)
    untiled, tile_size = as_search(Detector(options.checkpoint)), tiled.tiling.tile_size
    searches = {
        "Untiled": untiled,
        "`tile=True`, {}x{}".format(*tile_size): as_search(tiled),
        f"`tile={SLICER_SIDE}`": as_search(Detector(options.checkpoint, tile=SLICER_SIDE)),
        "The slicer's defaults": sv.InferenceSlicer(untiled),
    }
    for share in options.overlaps:
        overlap = tuple(round(share * side) for side in tile_size)
        merge, slicer = best_slicer(untiled, sheet, truth, slice_wh=tile_size, overlap_wh=overlap)
        searches[f"The slicer, our tile, overlap {share:.1%}, {merge}"] = slicer

    print(f"{len(annotations)} objects\n\n| | AP | AP50 | Seconds | CPU seconds |")
    print("|---|--:|--:|--:|--:|")
    for name, search in searches.items():
        search(sheet[: tile_size[1], : tile_size[0]])  # to warm up
        times = []
        for _ in range(options.repeats):
            start, cpu_start = time.perf_counter(), time.process_time()
            found = search(sheet)
            times.append((time.perf_counter() - start, time.process_time() - cpu_start))
        figures = *score(truth, found), *np.min(times, 0)
        print("| {} | {:.1f} | {:.1f} | {:.2f} | {:.2f} |".format(name, *figures), flush=True)


if __name__ == "__main__":
    main()
