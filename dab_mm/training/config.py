"""From a config, data and options to the final config of a run."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.device import get_device
from mmengine.logging import print_log

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.stored_config import inference_config
from dab_mm.config_files import CONFIG_DIR
from dab_mm.data.config_parts import (
    STAGES,
    Size,
    change_sizes,
    datasets_of,
    dicts_in,
    image_sizes,
    inference_size,
    type_of,
    with_short_side,
)
from dab_mm.data.inference_pipeline import ensure_test_pipeline, has_files
from dab_mm.errors import InputError, some_of
from dab_mm.training.data_folder import choose_classes, classes_of, set_classes, use_data_folder
from dab_mm.training.plan import Plan, Rules

# What other trainers call them. At the top of a config, nothing would read these.
_MEANT = {
    **dict.fromkeys(["epochs", "max_epochs", "max_iters"], "train_cfg.max_epochs or .max_iters"),
    **dict.fromkeys(["lr", "lr0"], "optim_wrapper.optimizer.lr"),
    **dict.fromkeys(["batch", "batch_size"], "train_dataloader.batch_size"),
    "imgsz": "--short-side",
    "seed": "randomness.seed",
}


@dataclass(frozen=True)
class Options:
    """The flags of ``dab-mm train`` and ``dab-mm test``. `overrides` are by dotted path."""

    data: Path | None = None
    val_share: float | None = None
    classes: Sequence[str] | None = None
    work_dir: str | Path | None = None
    minutes: float | None = None
    short_side: int | None = None
    max_detections: int | None = None
    precision: str | None = None
    amp: bool = False
    auto_scale_lr: bool = False
    tta: bool = False
    launcher: str = "none"
    overrides: Mapping[str, Any] = field(default_factory=dict)


def final_config(config: Config, options: Options, checkpoint: Checkpoint | None = None) -> Config:
    """A new config: to test `checkpoint` with, or without one, to train with.

    What the user set wins. The checkpoint, or in training the plan, fills in the rest.
    """
    cfg, stage = copy.deepcopy(config), "test" if checkpoint else "train"
    ensure_test_pipeline(cfg)
    if checkpoint and _is_one_of_ours(cfg):
        _prepare_images_as_for(checkpoint, cfg)
    if options.data:
        use_data_folder(cfg, options.data, options.val_share, to_train=not checkpoint)
    elif options.val_share is not None:
        raise InputError("--val-share needs --data")
    overrides = _for_stages_in_use(cfg, options.overrides)
    _override(cfg, overrides)
    if not any(map(has_files, datasets_of(cfg, stage))):
        raise InputError(f"there is no data to {stage} on: the config or --data has no such split")
    if options.classes:
        choose_classes(cfg, options.classes)

    # Only a size that differs from this one was chosen for a later test.
    cfg.setdefault("written_size", inference_size(config))
    planned = cfg.pop("plan_for_data", None)
    rules = Rules(**planned) if planned else None
    if checkpoint:
        size, settings = _as_trained(cfg, checkpoint, rules)
    elif rules and options.data:
        plan = Plan(cfg, rules, overrides.keys())
        size = plan.image_size(options.short_side)
        settings = plan.settings(size)
    else:
        size, settings = inference_size(cfg), {}

    _resize(cfg, size, options.short_side)
    cfg.merge_from_dict(settings)
    if "model.test_cfg.max_per_img" in settings:
        _count_detections(cfg, settings["model.test_cfg.max_per_img"])
    _override(cfg, overrides)  # the sizes among them were scaled with the rest
    if classes := classes_of(cfg, stage, checkpoint.classes if checkpoint else None):
        set_classes(cfg, classes)
    if not checkpoint:
        _score_the_start(cfg)
    _apply_flags(cfg, options)
    return cfg


def _score_the_start(cfg: Config) -> None:
    """Then ``best.pth`` is never worse than the weights that the run started from."""
    keeps_best = "dab_mm.BestCheckpointHook" in map(type_of, cfg.get("custom_hooks") or ())
    if keeps_best and cfg.get("load_from") and "max_iters" in cfg.train_cfg:
        cfg.train_cfg.setdefault("val_begin", 0)


def _for_stages_in_use(cfg: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Without the changes to a stage that `--data` has no split for."""
    unused = [
        path
        for path in overrides
        if (found := re.match(r"(train|val)_(dataloader|cfg|evaluator)\.", path))
        and cfg.get(f"{found[1]}_dataloader") is None
    ]
    if unused:
        print_log(f"There is no data for {some_of(unused)} to apply to", "current")
    return {path: value for path, value in overrides.items() if path not in unused}


def _override(cfg: Config, overrides: Mapping[str, Any]) -> None:
    name = cfg.filename or "the config"
    if unread := [key for key in overrides if key in _MEANT and key not in cfg]:
        meant = "; ".join(f"for {key}, use {_MEANT[key]}" for key in unread)
        raise InputError(f"--cfg-options don't fit {name}: {meant}")
    try:
        cfg.merge_from_dict(copy.deepcopy(dict(overrides)))
    except (KeyError, TypeError) as error:
        raise InputError(f"--cfg-options don't fit {name}: {error}") from error


def _is_one_of_ours(cfg: Config) -> bool:
    """Such a config names a kind of model, and says nothing of how this one was trained."""
    return bool(cfg.filename) and Path(cfg.filename).resolve().is_relative_to(CONFIG_DIR.resolve())


def _prepare_images_as_for(checkpoint: Checkpoint, cfg: Config) -> None:
    try:
        stored = Config(inference_config(checkpoint))
    except InputError:  # it has no config that can be built from
        return
    if type_of(stored.model) == type_of(cfg.model) and "data_preprocessor" in stored.model:
        cfg.model.data_preprocessor = stored.model.data_preprocessor
        datasets_of(cfg, "test")[0].pipeline = datasets_of(stored, "test")[0].pipeline


def _as_trained(
    cfg: Config, checkpoint: Checkpoint, rules: Rules | None
) -> tuple[Size | None, dict[str, Any]]:
    """The image size to test at, and the settings that a plan chose in training."""
    size = inference_size(cfg)
    if checkpoint.config is None:
        return size, {}
    stored = copy.deepcopy(checkpoint.config)
    ensure_test_pipeline(stored)
    written = [tuple(stored.get("written_size") or ()), *image_sizes(stored.get("test_pipeline"))]
    if size and (_is_one_of_ours(cfg) or size in written):
        size = inference_size(stored) or size
    return size, Plan.chosen_in(stored, cfg, rules) if rules else {}


def _resize(cfg: Config, size: Size | None, short_side: int | None) -> None:
    """Scale every size in pixels alike, so that test images get `size`, or that short side."""
    old = inference_size(cfg)
    if short_side and not old:
        raise InputError("--short-side needs a step that resizes in the config's test pipeline")
    if old and size:
        keys = [*(f"{stage}_dataloader" for stage in STAGES), "tta_pipeline", "custom_hooks"]
        parts = [*map(cfg.get, keys), cfg.model.get("data_preprocessor")]
        change_sizes(parts, old, with_short_side(size, short_side) if short_side else size)


def _apply_flags(cfg: Config, options: Options) -> None:
    if options.max_detections:
        cfg.merge_from_dict({"model.test_cfg.max_per_img": options.max_detections})
        _count_detections(cfg, options.max_detections)
    if options.precision:
        set_precision(cfg, options.precision)
    if options.amp:
        _use_mixed_precision(cfg)
    if options.auto_scale_lr:
        if "base_batch_size" not in cfg.get("auto_scale_lr", {}):
            raise InputError(f"{cfg.filename}: --auto-scale-lr needs auto_scale_lr.base_batch_size")
        cfg.auto_scale_lr.enable = True
    if options.tta:
        _use_test_time_augmentation(cfg, options.max_detections)
    cfg.work_dir = str(work_dir_of(cfg, options))
    cfg.launcher = options.launcher
    cfg.setdefault("runner_type", "dab_mm.Runner")


def work_dir_of(cfg: Config, options: Options) -> str | Path:
    named = options.work_dir or options.overrides.get("work_dir") or cfg.get("work_dir")
    return named or Path("work_dirs", Path(cfg.filename or "run").stem)


def _count_detections(cfg: Config, count: int) -> None:
    for evaluator in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if type_of(evaluator) == "dab_mm.CocoMetric":
            evaluator["max_detections"] = count


def set_precision(cfg: Config, precision: str) -> None:
    network = cfg.model.get("detector", cfg.model)
    if type_of(network).startswith("dab_mm."):
        network.precision = precision
    elif precision != "fp32":
        raise InputError(f"precision {precision} needs a dab_mm model, not {network.type}")


def _use_mixed_precision(cfg: Config) -> None:
    """MMDetection's float16 with loss scaling on a GPU, and bfloat16 where mmengine has none."""
    if get_device() in ("cpu", "mps"):
        set_precision(cfg, "bf16")
        return
    if cfg.get("optim_wrapper"):
        cfg.optim_wrapper.type = "AmpOptimWrapper"
        cfg.optim_wrapper.setdefault("loss_scale", "dynamic")
    if cfg.get("test_cfg"):
        cfg.test_cfg.fp16 = True


def _use_test_time_augmentation(cfg: Config, max_detections: int | None) -> None:
    """Use the config's `tta_model` and `tta_pipeline`, by default a flip, merged by NMS."""
    if "tracker" in cfg.model:
        raise InputError("--tta is for detectors, not trackers")
    dataset = datasets_of(cfg, "test")[0]
    *steps, pack = dataset.pipeline
    flips = [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)]
    meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
    pack = {**pack, "meta_keys": (*meta_keys, "flip", "flip_direction")}
    flipped = [*steps, dict(type="TestTimeAug", transforms=[flips, [pack]])]
    dataset.pipeline = cfg.get("tta_pipeline", flipped)

    most = (cfg.model.get("test_cfg") or {}).get("max_per_img", 100)
    merging = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=most)
    wrapper = cfg.get("tta_model", dict(type="DetTTAModel", tta_cfg=merging))
    cfg.model = {**wrapper, "module": cfg.model}
    if max_detections:
        cfg.model.tta_cfg.max_per_img = max_detections
