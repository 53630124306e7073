"""Scoring result files of the size of COCO's val2017 and of MOT17, drawn at random."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

from harness import OURS, Outputs, Row, Steps

# isort: split
import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dab_mm.commands.evaluate import score_files
from dab_mm.compat import import_trackeval

IMAGES, OBJECTS, DETECTIONS = 5000, 7, 100
SEQUENCES, FRAMES, PEOPLE = [f"MOT17-{number:02}" for number in range(21)], 760, 21


def rows(folder: Path) -> Iterator[Row]:
    for name, write, figures, peer, score in (
        ("COCO", _write_coco, ("AP", "AP50", "AP75", "APs"), "pycocotools", _by_pycocotools),
        ("MOT", _write_mot, ("HOTA", "MOTA", "IDF1"), "TrackEval", _by_trackeval),
    ):
        scorers = {OURS: partial(_by_ours, figures), peer: score}
        contenders = {who: partial(_steps, write, folder / name, f) for who, f in scorers.items()}
        size = "5000 images, 500,000 boxes" if name == "COCO" else "15,960 frames, 335,000 boxes"
        yield Row(f"{name} scoring, {size}", contenders, steps=1, warm_up=0, tolerance=2e-5)


def _steps(write: Callable, folder: Path, score: Callable) -> Steps:
    if not folder.exists():
        folder.mkdir()
        write(folder, np.random.default_rng(0))
    return repeat(partial(score, *sorted(folder.iterdir(), reverse=True)))


def _write_coco(folder: Path, random: np.random.Generator) -> None:
    boxes = random.uniform(5, 150, (IMAGES, OBJECTS, 4))
    labels = random.integers(1, 81, (IMAGES, OBJECTS))
    truth = [
        dict(image_id=image, category_id=int(label), bbox=box.tolist(), area=box[2] * box[3])
        for image in range(IMAGES)
        for box, label in zip(boxes[image], labels[image], strict=True)
    ]
    coco = dict(
        info={},
        images=[dict(id=id, file_name=f"{id}.jpg", width=640, height=480) for id in range(IMAGES)],
        categories=[dict(id=id, name=f"class {id}") for id in range(1, 81)],
        annotations=[dict(box, id=id, iscrowd=0) for id, box in enumerate(truth, 1)],
    )
    (folder / "truth.json").write_text(json.dumps(coco))
    found = []
    for image in range(IMAGES):
        near, errors = random.integers(OBJECTS, size=DETECTIONS), random.random(DETECTIONS)
        moved = boxes[image, near] * random.uniform(1 - errors, 1 + errors, (4, DETECTIONS)).T
        guessed = np.where(errors < 0.7, labels[image, near], random.integers(1, 81, DETECTIONS))
        found += [
            dict(image_id=image, category_id=label, bbox=box, score=round(1 - error, 4))
            for box, label, error in zip(
                moved.round(2).tolist(), guessed.tolist(), errors, strict=True
            )
        ]
    (folder / "results.json").write_text(json.dumps(found))


def _write_mot(folder: Path, random: np.random.Generator) -> None:
    frames, people = np.indices((FRAMES, PEOPLE)).reshape(2, -1)
    (folder / "results").mkdir()
    for name in SEQUENCES:
        paths = random.uniform(0, 1500, (PEOPLE, 2)) + random.normal(
            0, 3, (FRAMES, PEOPLE, 2)
        ).cumsum(0)
        boxes = np.c_[paths.reshape(-1, 2), np.tile([60, 150], (len(frames), 1))]
        ones = np.ones((len(frames), 3))
        (folder / f"truth/{name}/gt").mkdir(parents=True)
        for file, lifetime, spread in (
            (f"truth/{name}/gt/gt.txt", 200, 0),
            (f"results/{name}.txt", 150, 6),
        ):
            ids = 1 + people + frames // lifetime * PEOPLE
            table = np.c_[frames + 1, ids, boxes + random.normal(0, spread, boxes.shape), ones]
            np.savetxt(folder / file, table, "%g", ",")


def _by_ours(figures: tuple[str, ...], truth: Path, results: Path) -> Outputs:
    report = score_files(truth, results)
    return [torch.tensor([report[name] / 100 for name in figures])]


def _by_pycocotools(truth: Path, results: Path) -> Outputs:
    scorer = COCOeval(coco := COCO(truth), coco.loadRes(str(results)), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return [torch.tensor(scorer.stats[:4])]


def _by_trackeval(truth: Path, results: Path) -> Outputs:
    trackeval = import_trackeval()
    folders = dict(GT_FOLDER=str(truth), TRACKERS_FOLDER=str(results.parent), TRACKER_SUB_FOLDER="")
    chosen = dict(SEQ_INFO=dict.fromkeys(SEQUENCES, FRAMES), TRACKERS_TO_EVAL=[results.name])
    dataset = trackeval.datasets.MotChallenge2DBox(dict(folders, **chosen, SKIP_SPLIT_FOL=True))
    quiet = dict.fromkeys(["PLOT_CURVES", "OUTPUT_SUMMARY", "OUTPUT_DETAILED", "LOG_ON_ERROR"])
    metrics = [trackeval.metrics.HOTA(), trackeval.metrics.CLEAR(), trackeval.metrics.Identity()]
    found = trackeval.Evaluator(quiet).evaluate([dataset], metrics)[0]["MotChallenge2DBox"]
    hota, clear, identity = list(found[results.name]["COMBINED_SEQ"]["pedestrian"].values())[:3]
    return [torch.tensor([hota["HOTA"].mean(), clear["MOTA"], identity["IDF1"]])]
