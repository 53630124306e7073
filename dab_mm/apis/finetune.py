"""What surrounds a fine-tuning run: a plan that suits the data, and a report at the end."""

import math
import shlex
from pathlib import Path

import numpy as np
from mmengine import Config
from mmengine.device import get_device
from mmengine.dist import barrier, is_main_process
from mmengine.runner import Runner

from dab_mm.apis.config_edits import datasets_of, dicts_in, set_max_detections, type_of
from dab_mm.data.coco_file import CocoFile
from dab_mm.errors import InputError
from dab_mm.training.best import BEST, BestCheckpointHook, curve
from dab_mm.visualization.curves import plot_training

SMALL_OBJECT_SIDE = 16  # pixels that the smallest tenth of the objects should reach
FEWEST_PIXELS, MOST_PIXELS_ON_CPU, MOST_PIXELS_ON_GPU = 320 * 240, 448 * 336, 1024 * 768
# On a CPU, so many steps at the fewest pixels take about 10 minutes on 2 cores.
CPU_STEPS, STEP_OVERHEAD_IN_PIXELS = 1100, 30_000
FEW_HUNDRED = 500  # images; the schedule grows in proportion to any more
GPU_BATCH, GPU_EPOCHS, MOST_EPOCHS = 8, 50, 200
VALIDATIONS = 4
SPARE_QUERIES = 1.5


def plan(cfg: Config, short_side: int | None = None) -> None:
    """Set the image size, the batch and the number of steps, for the device and the data."""
    source = next(iter(datasets_of(cfg, "train") or datasets_of(cfg, "test")))
    coco, on_cpu = CocoFile(source.ann_file), get_device() == "cpu"
    if not coco.anns:
        raise InputError(f"{source.ann_file}: has no boxes")
    long, short = np.median(
        [sorted([i["width"], i["height"]])[::-1] for i in coco.imgs.values()], 0
    )
    pixels = _pixels_for(coco, MOST_PIXELS_ON_CPU if on_cpu else MOST_PIXELS_ON_GPU)
    factor = short_side / short if short_side else math.sqrt(pixels / (long * short))
    scale = round(long * factor), round(short * factor)
    for step in dicts_in([datasets_of(cfg, stage) for stage in ("train", "val", "test")]):
        if "scale" in step:
            step["scale"] = scale
    # Without spare queries, a crowded image's objects could not all be found.
    if (crowd := max(map(len, coco.imgToAnns.values()))) > cfg.model.num_queries / SPARE_QUERIES:
        cfg.model.num_queries = math.ceil(SPARE_QUERIES * crowd)
        set_max_detections(cfg, cfg.model.num_queries)
    if not cfg.get("train_dataloader"):
        return

    num_images, loader = len(coco.imgs), cfg.train_dataloader
    if on_cpu:
        cost = (math.prod(scale) + STEP_OVERHEAD_IN_PIXELS) / (
            FEWEST_PIXELS + STEP_OVERHEAD_IN_PIXELS
        )
        steps = CPU_STEPS / cost * max(1, num_images / FEW_HUNDRED)
    else:
        loader.update(batch_size=GPU_BATCH, num_workers=4)
        steps = max(CPU_STEPS, GPU_EPOCHS * num_images / GPU_BATCH)
    interval = math.ceil(min(steps, MOST_EPOCHS * num_images / loader.batch_size) / VALIDATIONS)
    cfg.train_cfg.update(max_iters=interval * VALIDATIONS, val_interval=interval)
    cfg.default_hooks.checkpoint.interval = interval


def _pixels_for(coco: CocoFile, most: int) -> float:
    areas = {key: image["width"] * image["height"] for key, image in coco.imgs.items()}
    shares = [
        box["bbox"][2] * box["bbox"][3] / areas[box["image_id"]] for box in coco.anns.values()
    ]
    wanted = SMALL_OBJECT_SIDE**2 / np.quantile(shares, 0.1)
    return max(FEWEST_PIXELS, min(wanted, most, np.median(list(areas.values()))))


def conclude(runner: Runner) -> str | None:
    """Say how to use the model. If the run kept a best checkpoint, score that and plot the run."""
    keeps_best = any(isinstance(hook, BestCheckpointHook) for hook in runner.hooks)
    best, plot = Path(runner.work_dir, BEST), Path(runner.work_dir, "training.png")
    if keeps_best and runner.cfg.get("test_dataloader"):
        _score_by_class(runner, best)
    model = str(best) if keeps_best else runner.message_hub.get_info("last_ckpt")
    if not (is_main_process() and model):
        return None
    lines = [f"The model is {model}"]
    if keeps_best:
        plot_training(curve(runner, "losses"), curve(runner, "scores"), plot)
        lines.append(f"Its loss and AP are plotted in {plot}")
    if type_of(runner.cfg.model).startswith("dab_mm."):
        command, what = (
            ("track", "VIDEO") if "tracker" in runner.cfg.model else ("detect", "IMAGES")
        )
        lines.append(
            f"To run it:\n\n    dab-mm {command} {shlex.quote(model)} {what} --out results"
        )
    return "\n".join(["", *lines, ""])


def _score_by_class(runner: Runner, checkpoint: Path) -> None:
    barrier()
    runner._resume = False
    runner.load_checkpoint(str(checkpoint))
    for metric in runner.test_evaluator.metrics:
        metric.classwise = True
    runner.test()
