"""Pointing a config at a data folder, and giving it the data's classes. Each works in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.config_parts import STAGES, datasets_of, dicts_in, type_of
from dab_mm.data.folders import Split, check_sequence_labels, find_sequence_splits
from dab_mm.data.inference_pipeline import has_files
from dab_mm.data.names import match_classes
from dab_mm.data.reading import log_once, reading_once
from dab_mm.data.splits import held_out_note, scored_split, training_splits
from dab_mm.data.summary import summary
from dab_mm.errors import InputError, some_of

Settings = dict[str, Any]

_CLIP_DATASETS = ("dab_mm.MOTDataset", "dab_mm.CocoVideoDataset", "dab_mm.CrowdHumanDataset")
# What a data set keeps when it is pointed elsewhere, whatever its type was.
_KEPT_FOR_CLIPS = ("pipeline", "test_mode", "indices", "max_frame_gap")
_LABEL_KEYS = ("ann_file", "split", "val_share")


def use_data_folder(
    cfg: Config, folder: Path, val_share: float | None = None, to_train: bool = True
) -> None:
    """Point each stage at `folder`, and turn off those that it has no split for.

    Without a split to score, testing keeps only its pipeline, for inference. `folder` may also be
    a data.yaml, a COCO file or a video. `val_share` is as for `training_splits` and `scored_split`.
    """
    is_tracker = "tracker" in cfg.model
    folder = folder.resolve() if folder.is_dir() else folder.parent.resolve() / folder.name
    if to_train and not datasets_of(cfg, "val") and not is_tracker:
        val_share = 0  # nothing would be scored on the held-out images
    with reading_once():
        if is_tracker:
            sources = _clip_sources(folder, val_share)
        else:
            sources = _image_sources(folder, val_share, to_train)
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


def _image_sources(folder: Path, val_share: float | None, to_train: bool) -> dict[str, Settings]:
    if to_train:
        splits = training_splits(folder, val_share)
    else:
        splits = training_splits(folder, 0) | {"test": scored_split(folder, val_share)}
    sources = {
        stage: _labels_in(split) | dict(data_prefix=dict(img=str(split.images)))
        for stage, split in splits.items()
    }
    if not to_train and splits["test"].val_share:
        log_once(held_out_note(labels_of(sources["test"])))
    return sources


def _labels_in(split: Split) -> Settings:
    settings = str(split.annotations), split.name, split.val_share
    return {key: value for key, value in zip(_LABEL_KEYS, settings, strict=True) if value}


def _use_images(cfg: Config, stage: str, dataset: Settings, source: Settings) -> None:
    dataset.pop("metainfo", None)
    _replace_labels(dataset, source)
    dataset.update(type="dab_mm.CocoDataset", data_root=None, data_prefix=source["data_prefix"])
    if stage != "train":
        _set_metric(cfg, stage, "CocoMetric", {"metric": "bbox"})
        _replace_labels(cfg[f"{stage}_evaluator"], source)
        cfg[f"{stage}_evaluator"].pop("classes", None)  # they were chosen among other data's


def _replace_labels(part: Settings, source: Settings) -> None:
    for key in _LABEL_KEYS:
        if key in source:
            part[key] = source[key]
        else:
            part.pop(key, None)


def _clip_sources(folder: Path, val_share: float | None) -> dict[str, Settings]:
    if val_share:
        raise InputError("a tracker validates on half of each clip, so --val-share can only be 0")
    check_sequence_labels(folder)
    sources: dict[str, Settings] = {
        stage: dict(type="dab_mm.MOTDataset", data_prefix=dict(img_path=str(path)))
        for stage, path in find_sequence_splits(folder).items()
    }
    if "val" in sources:
        sources["test"] = sources["val"]
    elif "train" in sources and val_share is None:
        whole = sources["train"]
        sources |= {"train": {**whole, "half": "first"}, "val": {**whole, "half": "second"}}
        sources.setdefault("test", sources["val"])
    return sources or {
        stage: _labels_in(split)
        | dict(type="dab_mm.CocoVideoDataset", data_prefix=dict(img_path=str(split.images)))
        for stage, split in training_splits(folder, 0).items()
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
    """The images, boxes and classes of a data set's config. If it names classes, only those."""
    labels = _all_labels_of(dataset)
    if classes := (dataset.get("metainfo") or {}).get("classes"):
        labels.keep_classes(classes)
    return labels


def _all_labels_of(dataset: Settings) -> CocoFile:
    root, images = Path(dataset.get("data_root") or ""), dataset.get("data_prefix", {}).get("img")
    return CocoFile(
        root / dataset["ann_file"],
        dataset.get("split"),
        dataset.get("val_share", 0),
        None if images is None else root / images,
    )


def choose_classes(cfg: Config, names: Sequence[str]) -> None:
    """Train on only these of the data's classes. They keep the data's order and spelling."""
    if (classes := classes_of(cfg, "train", None)) is None:
        raise InputError("--classes needs --data, or a data set of dab-mm's in the config")
    chosen = match_classes({name: name for name in names}, {name: name for name in classes})
    if unknown := [name for name in names if name not in chosen]:
        raise InputError(f"the data has no class {some_of(unknown)}, but {some_of(classes, 100)}")
    classes = tuple(name for name in classes if name in chosen.values())
    set_classes(cfg, classes)
    for evaluator in dicts_in([cfg.get("val_evaluator"), cfg.get("test_evaluator")]):
        if type_of(evaluator) == "dab_mm.CocoMetric":
            evaluator["classes"] = classes


def log_summary(cfg: Config) -> None:
    """Log a table of the boxes that a final config trains, validates and tests a detector on."""
    datasets = {stage: datasets_of(cfg, stage) for stage in STAGES}
    splits = {
        stage: list(map(_all_labels_of, parts))
        for stage, parts in datasets.items()
        if parts and all(map(_has_local_labels, parts))
    }
    if "val" in splits and _files_of(datasets["val"]) == _files_of(datasets["test"]):
        del splits["test"]
    if "train" in splits:
        log_once(summary(splits, classes_of(cfg, "train", None) or ()))


def _has_local_labels(dataset: Settings) -> bool:
    is_ours = type_of(dataset) == "dab_mm.CocoDataset"
    return is_ours and has_files(dataset) and not dataset.get("backend_args")


def _files_of(datasets: list[Settings]) -> list:
    return [dataset.get(key) for dataset in datasets for key in ("data_root", *_LABEL_KEYS)]


def set_classes(cfg: Config, classes: tuple[str, ...]) -> None:
    for stage in STAGES:
        for dataset in datasets_of(cfg, stage):
            dataset.metainfo = {**(dataset.get("metainfo") or {}), "classes": classes}
    # A backbone or a re-identification network may have classes of its own.
    network = cfg.model.get("detector", cfg.model)
    for part in dicts_in([part for name, part in network.items() if name != "backbone"]):
        if "num_classes" in part:
            part["num_classes"] = len(classes)
