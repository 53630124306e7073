"""Trying a trained detector on a few training images, to see what it makes of their objects."""

import copy
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torchvision.ops import box_convert, box_iou

from dab_mm.checkpoints.checkpoint import Checkpoint, misfit_error
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.config_parts import Size, change_sizes, datasets_of, image_sizes, with_short_side
from dab_mm.data.loading import with_our_loader
from dab_mm.data.names import match_classes
from dab_mm.evaluation.coco_scores import COCO_MAX_DETECTIONS, figures, ranks, run_coco_eval
from dab_mm.training.data_folder import labels_of
from dab_mm.training.plan import small_object_share
from dab_mm.training.rehearsal import agreed, rehearsing

NUM_IMAGES = 32
MIN_AP_OF_KNOWN_OBJECTS = 0.25
# A new class is made of the classes that have this share of the scores on its objects,
MIN_SHARE = 0.1
MIN_MEAN_SCORE = 0.05  # if those objects get at least this score, on average.
# On a CPU, smaller images allow more steps. They are used if their objects stay large,
LARGE_OBJECT_SIDE, MIN_SHORT_SIDE = 64, 400
MAX_GROWTH_OF_ERROR = 1.15  # and if 1 - AP grows by so little that those steps win it back.

Found = dict[Any, InstanceData]  # each image's detections, by its id
Mixes = dict[Any, dict[int, float]]  # for a category's id, the share of each of the model's labels


@dataclass(frozen=True)
class Trial:
    """A run's config keeps it, so that a resumed run makes the same choices."""

    checkpoint: str
    num_images: int
    ap: float  # with each of the data's classes read from its origins
    origins: dict[str, dict[str, float]]  # for a class, the shares of the model's classes in it
    short_side: int | None  # a smaller one than the model's own, if that serves as well
    trained_rate: float  # the learning rate that the model was trained at

    @property
    def knows_the_objects(self) -> bool:
        return self.ap >= MIN_AP_OF_KNOWN_OBJECTS


def run_trial(checkpoint: Checkpoint, cfg: Config, dataset: dict, trained_rate: float) -> Trial:
    """`cfg` has the checkpoint's model and test pipeline, and `dataset` is the training data's."""
    truth = labels_of(dataset)
    classes = dataset["metainfo"]["classes"]
    names = dict(zip(truth.get_cat_ids(classes), classes, strict=True))
    pipeline = datasets_of(cfg, "test")[0].pipeline
    size = next(iter(image_sizes(pipeline)), None)
    smaller = size and _smaller_size(size, truth)
    truth.keep_images(_choose_images(truth, list(names)))
    with rehearsing(cfg) as model:
        if faults := checkpoint.load_into(model, cfg.model):
            raise misfit_error(checkpoint.source, faults)
        found = _detect(model, pipeline, truth)
        kept = match_classes(names, dict(enumerate(checkpoint.classes or ())))
        mixes = _origins(truth, found) | {id: {label: 1.0} for id, label in kept.items()}
        mixes = {id: mixes.get(id, {}) for id in names}
        ap, short_side = _average_precision(truth, found, mixes), None

        if size and smaller:
            change_sizes(pipeline := copy.deepcopy(pipeline), size, smaller)
            found = _detect(model, pipeline, truth)
            if 1 - _average_precision(truth, found, mixes) <= MAX_GROWTH_OF_ERROR * (1 - ap):
                short_side = min(smaller)

    origins = {
        names[id]: {checkpoint.classes[label]: share for label, share in mix.items()}
        for id, mix in mixes.items()
        if mix and checkpoint.classes
    }
    return agreed(Trial(checkpoint.source, len(truth.imgs), ap, origins, short_side, trained_rate))


def _choose_images(truth: CocoFile, categories: list) -> list:
    """The classes take turns, so that the rare ones are seen too."""
    by_class = [list(dict.fromkeys(truth.catToImgs[id])) for id in categories]
    for images in by_class:
        random.Random(0).shuffle(images)
    in_turns = chain.from_iterable(zip_longest(*(images[:NUM_IMAGES] for images in by_class)))
    return [id for id in dict.fromkeys(in_turns) if id is not None][:NUM_IMAGES]


@torch.no_grad()
def _detect(model: BaseModel, pipeline: list, truth: CocoFile) -> Found:
    prepare, found = Compose(with_our_loader(pipeline)), {}
    for id in truth.imgs:
        packed = prepare(dict(img_id=id, img_path=str(truth.image_path(id)), instances=[]))
        (sample,) = model.eval().test_step(pseudo_collate([packed]))
        found[id] = sample.pred_instances.cpu()
    return found


def _origins(truth: CocoFile, found: Found) -> Mixes:
    """What the model calls the objects of each category."""
    votes: dict[Any, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    num_objects: Counter = Counter()
    for image, pred in found.items():
        for annotation in truth.imgToAnns[image]:
            box = box_convert(torch.tensor([annotation["bbox"]]), "xywh", "xyxy")
            on_object = pred[box_iou(box, pred.bboxes)[0] >= 0.5]
            num_objects[annotation["category_id"]] += 1
            for label, score in zip(on_object.labels.tolist(), on_object.scores, strict=True):
                votes[annotation["category_id"]][label] += float(score)

    mixes = {}
    for id, scores in votes.items():
        total = sum(scores.values())
        main = {label: score for label, score in scores.items() if score >= MIN_SHARE * total}
        if total >= MIN_MEAN_SCORE * num_objects[id]:
            mixes[id] = {label: round(x / sum(main.values()), 3) for label, x in main.items()}
    return mixes


def _average_precision(truth: CocoFile, found: Found, mixes: Mixes) -> float:
    image_ranks, rows = ranks(truth.imgs), []
    for image, pred in found.items():
        boxes = box_convert(pred.bboxes, "xyxy", "xywh").tolist()
        detections = list(zip(boxes, pred.scores.tolist(), pred.labels.tolist(), strict=True))
        for index, mix in enumerate(mixes.values()):
            rows += [
                (image_ranks[image], *box, score, index)
                for box, score, label in detections
                if label in mix
            ]
    if not rows:
        return 0.0
    scorer = run_coco_eval(truth, np.array(rows), [COCO_MAX_DETECTIONS], list(mixes))
    return round(figures(scorer, [])[0].get("AP", 0.0), 3)


def _smaller_size(size: Size, truth: CocoFile) -> Size | None:
    if get_device() != "cpu":
        return None
    object_side = math.sqrt(small_object_share(truth)) * min(size)
    short_side = max(MIN_SHORT_SIDE, round(min(size) * LARGE_OBJECT_SIDE / object_side))
    return with_short_side(size, short_side) if short_side < 0.8 * min(size) else None
