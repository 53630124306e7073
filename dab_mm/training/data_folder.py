"""Pointing a config at a data folder, and giving it the data's classes. Each works in place."""

from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.config_parts import STAGES, datasets_of, dicts_in, type_of
from dab_mm.data.folders import find_sequence_splits, find_splits
from dab_mm.data.inference_pipeline import has_files

Settings = dict[str, Any]

_CLIP_DATASETS = ("dab_mm.MOTDataset", "dab_mm.CocoVideoDataset", "dab_mm.CrowdHumanDataset")
# What a data set keeps when it is pointed elsewhere, whatever its type was.
_KEPT_FOR_CLIPS = ("pipeline", "test_mode", "indices", "max_frame_gap")


def use_data_folder(cfg: Config, folder: Path) -> None:
    """Point each stage at `folder`, and turn off those that it has no split for.

    Testing scores the validation split, or else the test split. With neither, it keeps only its
    pipeline, for inference.
    """
    is_tracker = "tracker" in cfg.model
    sources = (_clip_sources if is_tracker else _image_sources)(folder.resolve())
    for stage in STAGES:
        if not (datasets := datasets_of(cfg, stage)):
            continue
        if stage not in sources and stage == "test":
            _forget_files(cfg, datasets[0])
        elif stage not in sources:
            _turn_off(cfg, stage)
        elif is_tracker:
            _use_clips(cfg, stage, datasets[0], sources[stage])
        else:
            _use_images(cfg, stage, datasets[0], sources[stage])


def _image_sources(folder: Path) -> dict[str, Settings]:
    splits = find_splits(folder)
    if "val" in splits:
        splits["test"] = splits["val"]
    return {
        stage: dict(ann_file=str(annotations), data_prefix=dict(img=str(images)))
        for stage, (annotations, images) in splits.items()
    }


def _use_images(cfg: Config, stage: str, dataset: Settings, source: Settings) -> None:
    dataset.pop("metainfo", None)
    dataset.update(source, type="dab_mm.CocoDataset", data_root=None)
    if stage != "train":
        _set_metric(cfg, stage, "CocoMetric", {"metric": "bbox"})
        cfg[f"{stage}_evaluator"]["ann_file"] = source["ann_file"]


def _clip_sources(folder: Path) -> dict[str, Settings]:
    sources: dict[str, Settings] = {
        stage: dict(type="dab_mm.MOTDataset", data_prefix=dict(img_path=str(path)))
        for stage, path in find_sequence_splits(folder).items()
    }
    if "val" in sources:
        sources["test"] = sources["val"]
    elif "train" in sources:
        whole = sources["train"]
        sources |= {"train": {**whole, "half": "first"}, "val": {**whole, "half": "second"}}
        sources.setdefault("test", sources["val"])
    return sources or {
        stage: dict(
            type="dab_mm.CocoVideoDataset",
            ann_file=source["ann_file"],
            data_prefix=dict(img_path=source["data_prefix"]["img"]),
        )
        for stage, source in _image_sources(folder).items()
    }


def _use_clips(cfg: Config, stage: str, dataset: Settings, source: Settings) -> None:
    kept = set(_KEPT_FOR_CLIPS)
    if dataset["type"] == source["type"]:  # such as the choice of people from COCO
        kept |= {"metainfo", "filter_cfg", "public"}
    for key in dataset.keys() - kept:
        del dataset[key]
    dataset.update(source)
    if stage != "train":
        cfg[f"{stage}_dataloader"].sampler = dict(type="dab_mm.ClipSampler")
        _set_metric(cfg, stage, "MOTChallengeMetric", {})


def _set_metric(cfg: Config, stage: str, name: str, defaults: Settings) -> None:
    evaluator = cfg.get(f"{stage}_evaluator")
    kept = evaluator if name in type_of(evaluator) else defaults
    cfg[f"{stage}_evaluator"] = {**kept, "type": f"dab_mm.{name}"}


def _forget_files(cfg: Config, dataset: Settings) -> None:
    kept = dict(type=dataset["type"], test_mode=True, pipeline=dataset["pipeline"])
    cfg.test_dataloader.dataset = kept


def _turn_off(cfg: Config, stage: str) -> None:
    extras = ["optim_wrapper", "param_scheduler"] if stage == "train" else [f"{stage}_evaluator"]
    for key in (f"{stage}_dataloader", f"{stage}_cfg", *extras):
        cfg[key] = None


def classes_of(cfg: Config, stage: str, known: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """Those that the config names, or the `known` ones, or the data's. None for stock data sets."""
    dataset: Any = next(iter(datasets_of(cfg, stage)), None)
    if type_of(dataset) not in ("dab_mm.CocoDataset", *_CLIP_DATASETS) or not has_files(dataset):
        return None
    if classes := (dataset.get("metainfo") or {}).get("classes") or known:
        return tuple(classes)
    if dataset.type in _CLIP_DATASETS:
        return DATASETS.build({**dataset, "pipeline": []}).metainfo["classes"]
    return labels_of(dataset).classes


def labels_of(dataset: Settings) -> CocoFile:
    """The images, boxes and classes of a data set's config."""
    return CocoFile(Path(dataset.get("data_root") or "", dataset["ann_file"]))


def set_classes(cfg: Config, classes: tuple[str, ...]) -> None:
    for stage in STAGES:
        for dataset in datasets_of(cfg, stage):
            dataset.metainfo = {**(dataset.get("metainfo") or {}), "classes": classes}
    # A backbone or a re-identification network may have classes of its own.
    network = cfg.model.get("detector", cfg.model)
    for part in dicts_in([part for name, part in network.items() if name != "backbone"]):
        if "num_classes" in part:
            part["num_classes"] = len(classes)
