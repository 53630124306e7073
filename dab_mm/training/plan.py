"""The settings of `dab_detr_finetune` that depend on the data and on the device."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.device import get_device

from dab_mm.config_files import read_config
from dab_mm.data.config_parts import Size, datasets_of, inference_size, with_short_side
from dab_mm.detection.matching import MAX_PLANNED_QUERIES
from dab_mm.errors import InputError
from dab_mm.training.data_folder import labels_of

RECIPE = "dab_detr_finetune"
SMALL_OBJECT_SIDE = 16  # pixels that the smallest tenth of the objects should reach
MIN_PIXELS, MAX_PIXELS_ON_CPU, MAX_PIXELS_ON_GPU = 320 * 240, 448 * 336, 1024 * 768
# On a CPU, so many steps at the fewest pixels take about 10 minutes on 2 cores.
CPU_STEPS, CPU_BATCH, STEP_OVERHEAD_IN_PIXELS = 1100, 2, 30_000
SMALL_DATASET_IMAGES = 500  # images; the schedule grows in proportion to any more
GPU_BATCH, GPU_WORKERS, GPU_EPOCHS, MAX_EPOCHS = 8, 4, 50, 200
VALIDATIONS = 4
SPARE_QUERIES = 1.5

_QUERIES, _DETECTIONS = "model.num_queries", "model.test_cfg.max_per_img"


class Plan:
    """Chooses the settings that the user has left open.

    A setting is the user's if it is among the dotted paths `overridden`, or if the config has
    another value for it than the recipe. Each choice follows from those before it, whoever made
    them: the intervals from the number of steps, and that from the batch and the image size.
    """

    def __init__(self, cfg: Config, overridden: Collection[str]) -> None:
        self._cfg, self._overridden = cfg, overridden
        self._recipe = read_config(RECIPE)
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
    def chosen_in(stored: Mapping[str, Any], cfg: Config) -> dict[str, Any]:
        """What a plan chose for the model of the `stored` config, and `cfg` leaves open."""
        recipe = read_config(RECIPE)
        return {
            path: _at(stored, path)
            for path in (_QUERIES, _DETECTIONS)
            if _at(cfg, path) == _at(recipe, path) and _at(stored, path)
        }

    def image_size(self, short_side: int | None) -> Size:
        """The long and the short side, in the proportions of the data's usual image."""
        written = inference_size(self._cfg)
        if written and (written != inference_size(self._recipe) or not self._sizes):
            return with_short_side(written, short_side) if short_side else written
        short, long = np.median([sorted(size) for size in self._sizes.values()], 0)
        factor = short_side / short if short_side else math.sqrt(self._pixels() / (long * short))
        return round(long * factor), round(short * factor)

    def settings(self, size: Size) -> dict[str, Any]:
        """The values for images of `size`, by dotted path."""
        self._plan_queries()
        batch_size = self._choose(
            "train_dataloader.batch_size", None if self._on_cpu else GPU_BATCH
        )
        self._choose("train_dataloader.num_workers", None if self._on_cpu else GPU_WORKERS)
        if "max_iters" in self._cfg.train_cfg:
            steps = self._choose("train_cfg.max_iters", self._steps(size, batch_size))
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
        areas = {key: math.prod(size) for key, size in self._sizes.items()}
        shares = [
            box["bbox"][2] * box["bbox"][3] / areas[box["image_id"]]
            for box in self._data.anns.values()
            if box["image_id"] in areas
        ]
        wanted = SMALL_OBJECT_SIDE**2 / np.quantile(shares or [1], 0.1)
        most = MAX_PIXELS_ON_CPU if self._on_cpu else MAX_PIXELS_ON_GPU
        return max(MIN_PIXELS, min(wanted, most, np.median(list(areas.values()))))

    def _steps(self, size: Size, batch_size: int) -> int:
        num_images = len(self._data.imgs)
        if self._on_cpu:
            step_cost = batch_size * (math.prod(size) + STEP_OVERHEAD_IN_PIXELS)
            usual_cost = CPU_BATCH * (MIN_PIXELS + STEP_OVERHEAD_IN_PIXELS)
            steps = CPU_STEPS * usual_cost / step_cost * max(1, num_images / SMALL_DATASET_IMAGES)
        else:
            steps = max(CPU_STEPS, GPU_EPOCHS * num_images / batch_size)
        steps = min(steps, MAX_EPOCHS * num_images / batch_size)
        return VALIDATIONS * math.ceil(steps / VALIDATIONS)


def _at(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = (config or {}).get(key)
    return config
