"""The changes to a config that the flags for size and precision stand for. Each works in place."""

from collections.abc import Iterator
from typing import Any

from mmengine import Config, ConfigDict
from mmengine.device import get_device

from dab_mm.errors import InputError

STAGES = ("train", "val", "test")


def datasets_of(cfg: Config, stage: str) -> list[ConfigDict]:
    """The data sets of a stage, inside any wrappers such as `RepeatDataset` or `ConcatDataset`."""
    parts = dicts_in((cfg.get(f"{stage}_dataloader") or {}).get("dataset"))
    return [part for part in parts if part.keys() & {"pipeline", "ann_file", "data_prefix"}]


def type_of(config: Any) -> str:
    return str(config.get("type")) if isinstance(config, dict) else ""


def set_precision(cfg: Config, precision: str) -> None:
    network = cfg.model.get("detector", cfg.model)
    if type_of(network).startswith("dab_mm."):
        network.precision = precision
    elif precision != "fp32":
        raise InputError(f"precision {precision} needs a dab_mm model, not {network.type}")


def set_max_detections(cfg: Config, count: int) -> None:
    """In an image: what the model reports, and what COCO's scores count."""
    cfg.merge_from_dict({"model.test_cfg.max_per_img": count})
    for evaluator in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if type_of(evaluator) == "dab_mm.CocoMetric":
            evaluator["max_detections"] = count


def use_mixed_precision(cfg: Config) -> None:
    """MMDetection's float16 with loss scaling on a GPU, and bfloat16 on a CPU."""
    if get_device() == "cpu":
        set_precision(cfg, "bf16")
        return
    if cfg.get("optim_wrapper"):
        cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    if cfg.get("test_cfg"):
        cfg.test_cfg.fp16 = True


def set_short_side(cfg: Config, short_side: int) -> None:
    """Scale every resize and crop alike, so that test images get this short side."""
    pipelines = {
        stage: [dataset.get("pipeline") for dataset in datasets_of(cfg, stage)] for stage in STAGES
    }
    test_scale = _scale_in(pipelines["test"])
    if test_scale is None:
        raise InputError("--short-side needs a step with a scale in the config's test pipeline")
    for step in dicts_in(list(pipelines.values())):
        for key in ("scale", "scales", "crop_size"):
            if key in step and step.get("crop_type", "absolute").startswith("absolute"):
                step[key] = _scaled(step[key], short_side / min(test_scale))


def _scale_in(pipeline: Any) -> tuple[int, int] | None:
    return next((step["scale"] for step in dicts_in(pipeline) if "scale" in step), None)


def describe_schedule(cfg: Config) -> str:
    scale, loop = _scale_in(datasets_of(cfg, "train")), cfg.train_cfg
    size = f"images within {scale[0]}x{scale[1]}" if isinstance(scale, tuple | list) else "images"
    length = f"{loop.max_iters} steps" if "max_iters" in loop else f"{loop.max_epochs} epochs"
    return f"{size}, in batches of {cfg.train_dataloader.get('batch_size', 1)}, for {length}"


def _scaled(sizes: Any, factor: float) -> Any:
    if isinstance(sizes, list | tuple):
        return type(sizes)(_scaled(size, factor) for size in sizes)
    return round(sizes * factor)


def use_test_time_augmentation(cfg: Config) -> None:
    """Use the config's `tta_model` and `tta_pipeline`, by default a flip, merged by NMS."""
    if "tracker" in cfg.model:
        raise InputError("--tta is for detectors, not trackers")
    dataset = datasets_of(cfg, "test")[0]
    *steps, pack = dataset.pipeline
    flips = [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)]
    meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
    pack = {**pack, "meta_keys": (*meta_keys, "flip", "flip_direction")}
    flipped = [*steps, dict(type="TestTimeAug", transforms=[flips, [pack]])]
    merge = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=100)
    dataset.pipeline = cfg.get("tta_pipeline", flipped)
    cfg.model = {
        **cfg.get("tta_model", dict(type="DetTTAModel", tta_cfg=merge)),
        "module": cfg.model,
    }


def dicts_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from dicts_in(item)
