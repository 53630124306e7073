"""The settings of a fine-tuning recipe that depend on the data and on the device."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.device import get_device

from dab_mm.config_files import read_config
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.config_parts import Size, datasets_of, inference_size, with_short_side
from dab_mm.detection.matching import MAX_PLANNED_QUERIES
from dab_mm.errors import InputError
from dab_mm.training.data_folder import labels_of

MAX_PIXELS_ON_GPU = 1024 * 768
# For a recipe that is not timed. On a CPU, so many steps take at most 10 minutes on 2 cores.
CPU_STEPS, CPU_BATCH, STEP_OVERHEAD_IN_PIXELS = 1100, 2, 30_000
SMALL_DATASET_IMAGES = 500  # the schedule grows in proportion to any more
GPU_WORKERS, GPU_EPOCHS, MAX_EPOCHS = 4, 50, 200
VALIDATIONS = 4
SPARE_QUERIES = 1.5

_QUERIES, _DETECTIONS = "model.num_queries", "model.test_cfg.max_per_img"


@dataclass(frozen=True)
class Rules:
    """A config's `plan_for_data`."""

    recipe: str  # the config whose values the plan may replace
    # The pixels that the smallest tenth of the objects should reach. Without it, the model is a
    # trained one, and keeps its image size and its queries.
    small_object_side: int | None = None
    min_pixels: int = 0
    max_pixels_on_cpu: int = 0
    batch_size_on_gpu: int | None = None
    echoes_on_cpu: int | None = None
    # The run lasts `epochs`, or `min_steps` if that is more, but at most `minutes`.
    minutes: float | None = None
    epochs: int = 0
    min_steps: int = 0


class Plan:
    """Chooses the settings that the user has left open.

    A setting is the user's if it is among the dotted paths `overridden`, or if the config has
    another value for it than the recipe. Each choice follows from those before it, whoever made
    them: the intervals from the number of steps, and that from the batch and the image size.
    """

    def __init__(self, cfg: Config, rules: Rules, overridden: Collection[str]) -> None:
        self._cfg, self._rules, self._overridden = cfg, rules, overridden
        self._recipe = read_config(rules.recipe)
        self._on_cpu = get_device() == "cpu"
        self._chosen: dict[str, Any] = {}
        self._data = labels_of(datasets_of(cfg, "train")[0])
        if not self._data.anns:
            raise InputError(f"{self._data.path}: has no boxes")
        self._sizes = {  # of the images whose size the file gives
            key: (image["width"], image["height"])
            for key, image in self._data.imgs.items()
            if image["width"]
        }

    @staticmethod
    def chosen_in(stored: Mapping[str, Any], cfg: Config, rules: Rules) -> dict[str, Any]:
        """What a plan chose for the model of the `stored` config, and `cfg` leaves open."""
        recipe = read_config(rules.recipe)
        return {
            path: _at(stored, path)
            for path in (_QUERIES, _DETECTIONS)
            if _at(cfg, path) == _at(recipe, path) and _at(stored, path)
        }

    def image_size(self, short_side: int | None) -> Size | None:
        """The long and the short side, in the proportions of the data's usual image."""
        written = inference_size(self._cfg)
        if not self._rules.small_object_side:
            return written
        if written and (written != inference_size(self._recipe) or not self._sizes):
            return with_short_side(written, short_side) if short_side else written
        short, long = np.median([sorted(size) for size in self._sizes.values()], 0)
        factor = short_side / short if short_side else math.sqrt(self._pixels() / (long * short))
        return round(long * factor), round(short * factor)

    def settings(self, size: Size | None) -> dict[str, Any]:
        """The values for images of `size`, by dotted path."""
        if self._rules.small_object_side:
            self._plan_queries()
        gpu_batch_size = None if self._on_cpu else self._rules.batch_size_on_gpu
        batch_size = self._choose("train_dataloader.batch_size", gpu_batch_size)
        self._choose("train_dataloader.num_workers", None if self._on_cpu else GPU_WORKERS)
        if "max_iters" in self._cfg.train_cfg:
            self._choose("train_cfg.echoes", self._rules.echoes_on_cpu if self._on_cpu else None)
            steps = self._choose("train_cfg.max_iters", self._steps(size, batch_size))
            if self._rules.minutes and "train_cfg.max_iters" in self._chosen:
                self._chosen["default_minutes"] = self._rules.minutes
            interval = self._choose("train_cfg.val_interval", math.ceil(steps / VALIDATIONS))
            between_saves = min(interval, math.ceil(steps / VALIDATIONS))
            self._choose("default_hooks.checkpoint.interval", between_saves)
        return self._chosen

    def _choose(self, path: str, planned: Any) -> Any:
        """Plan a value, unless it is None or the user set one. Returns the one that holds."""
        written = _at(self._cfg, path)
        if planned is None or path in self._overridden or written != _at(self._recipe, path):
            return written
        self._chosen[path] = planned
        return planned

    def _plan_queries(self) -> None:
        # Without spare queries, a crowded image's objects could not all be found.
        needed = math.ceil(SPARE_QUERIES * max(map(len, self._data.imgToAnns.values())))
        needed = min(needed, MAX_PLANNED_QUERIES)
        queries = self._choose(_QUERIES, needed if needed > _at(self._cfg, _QUERIES) else None)
        self._choose(_DETECTIONS, queries if queries > _at(self._recipe, _DETECTIONS) else None)

    def _pixels(self) -> float:
        rules = self._rules
        wanted = (rules.small_object_side or 0) ** 2 / small_object_share(self._data)
        most = rules.max_pixels_on_cpu if self._on_cpu else MAX_PIXELS_ON_GPU
        usual = np.median([math.prod(size) for size in self._sizes.values()])
        return max(rules.min_pixels, min(wanted, most, usual))

    def _steps(self, size: Size | None, batch_size: int) -> int:
        num_images, rules = len(self._data.imgs), self._rules
        if rules.minutes:
            steps = max(rules.min_steps, rules.epochs * num_images / batch_size)
        elif self._on_cpu:
            step_cost = batch_size * (math.prod(size or ()) + STEP_OVERHEAD_IN_PIXELS)
            usual_cost = CPU_BATCH * (rules.min_pixels + STEP_OVERHEAD_IN_PIXELS)
            steps = CPU_STEPS * usual_cost / step_cost * max(1, num_images / SMALL_DATASET_IMAGES)
        else:
            steps = max(CPU_STEPS, GPU_EPOCHS * num_images / batch_size)
        steps = min(steps, MAX_EPOCHS * num_images / batch_size)
        return VALIDATIONS * math.ceil(steps / VALIDATIONS)


def small_object_share(data: CocoFile) -> float:
    """The share of their image's area that nine in ten objects reach."""
    areas = {id: x["width"] * x["height"] for id, x in data.imgs.items() if x["width"]}
    shares = [
        box["bbox"][2] * box["bbox"][3] / areas[box["image_id"]]
        for box in data.anns.values()
        if box["image_id"] in areas
    ]
    return float(np.quantile(shares or [1], 0.1))


def _at(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = (config or {}).get(key)
    return config
