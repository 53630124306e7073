"""The changes to a config that the tools' flags stand for. Each works in place."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine import Config, ConfigDict
from mmengine.device import get_device

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.folders import find_splits
from dab_mm.errors import InputError

STAGES = ("train", "val", "test")


def dataset_of(cfg: Config, stage: str) -> ConfigDict | None:
    """The data set of a stage, inside any wrappers such as `RepeatDataset`."""
    dataset = (cfg.get(f"{stage}_dataloader") or {}).get("dataset")
    while dataset and "dataset" in dataset:
        dataset = dataset.dataset
    return dataset


def use_data_folder(cfg: Config, folder: Path) -> None:
    """Point each stage at the COCO-style `folder`, and turn off those that it has no split for.

    Testing scores the validation split, or else the test split.
    """
    splits = find_splits(folder.resolve())
    if "val" in splits:
        splits["test"] = splits["val"]
    for stage in STAGES:
        if (dataset := dataset_of(cfg, stage)) is None:
            continue
        if stage not in splits:
            _turn_off(cfg, stage)
            continue
        annotations, images = map(str, splits[stage])
        dataset.pop("metainfo", None)
        dataset.update(
            type="dab_mm.CocoDataset",
            data_root=None,
            ann_file=annotations,
            data_prefix=dict(img=images),
        )
        if stage != "train":
            evaluator = cfg.get(f"{stage}_evaluator")
            kept = evaluator if "CocoMetric" in _type_of(evaluator) else {"metric": "bbox"}
            cfg[f"{stage}_evaluator"] = {
                **kept,
                "type": "dab_mm.CocoMetric",
                "ann_file": annotations,
            }


def _type_of(config: Any) -> str:
    return str(config.get("type")) if isinstance(config, dict) else ""


def _turn_off(cfg: Config, stage: str) -> None:
    extras = ["optim_wrapper", "param_scheduler"] if stage == "train" else [f"{stage}_evaluator"]
    for key in (f"{stage}_dataloader", f"{stage}_cfg", *extras):
        cfg[key] = None


def settle_classes(cfg: Config, stage: str, known: tuple[str, ...] | None = None) -> None:
    """Where the config leaves the classes open, take the `known` ones, or else the file's."""
    dataset = dataset_of(cfg, stage)
    if dataset is None or dataset.type != "dab_mm.CocoDataset":
        return
    classes = (dataset.get("metainfo") or {}).get("classes") or known
    file = Path(dataset.get("data_root") or "", dataset.ann_file)
    set_classes(cfg, tuple(classes or CocoFile(file).classes))


def set_classes(cfg: Config, classes: tuple[str, ...]) -> None:
    for stage in STAGES:
        if dataset := dataset_of(cfg, stage):
            dataset.metainfo = {**(dataset.get("metainfo") or {}), "classes": classes}
    for part in _dicts_in(cfg.model):
        if "num_classes" in part:
            part["num_classes"] = len(classes)


def set_precision(cfg: Config, precision: str) -> None:
    if _type_of(cfg.model).startswith("dab_mm."):
        cfg.model.precision = precision
    elif precision != "fp32":
        raise InputError(f"precision {precision} needs a dab_mm detector, not {cfg.model.type}")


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
        stage: dataset.get("pipeline", [])
        for stage in STAGES
        if (dataset := dataset_of(cfg, stage))
    }
    steps = _dicts_in(pipelines.get("test", []))
    test_scale = next((step["scale"] for step in steps if "Resize" in _type_of(step)), None)
    if test_scale is None:
        raise InputError("--short-side needs a Resize step in the config's test pipeline")
    for step in _dicts_in(list(pipelines.values())):
        for key in ("scale", "scales", "crop_size"):
            if key in step and step.get("crop_type", "absolute").startswith("absolute"):
                step[key] = _scaled(step[key], short_side / min(test_scale))


def _scaled(sizes: Any, factor: float) -> Any:
    if isinstance(sizes, list | tuple):
        return type(sizes)(_scaled(size, factor) for size in sizes)
    return round(sizes * factor)


def use_test_time_augmentation(cfg: Config) -> None:
    """Use the config's `tta_model` and `tta_pipeline`, by default a flip, merged by NMS."""
    dataset: Any = dataset_of(cfg, "test")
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


def _dicts_in(value: Any) -> Iterator[dict]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _dicts_in(item)
