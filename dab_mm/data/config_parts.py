"""Finding the data sets and the image sizes in a config."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from mmdet.registry import TRANSFORMS

STAGES = ("train", "val", "test")

Part = dict[str, Any]
Size = tuple[int, ...]

# The settings that are in pixels, by a step's type. Others of the same names are ratios.
_RESIZING = {
    "Resize": ("scale",),
    "ResizeWithin": ("scale",),
    "FixScaleResize": ("scale",),
    "FixShapeResize": ("width", "height"),
    "RandomResize": ("scale",),
    "RandomChoiceResize": ("scales",),
    "ResizeShortestEdge": ("scale", "max_size"),
    "MultiScaleFlipAug": ("scales",),
    "Letterbox": ("scale",),
}
_PIXEL_SETTINGS = {
    **_RESIZING,
    **dict.fromkeys(["Mosaic", "CachedMosaic", "MixUp", "CachedMixUp"], ("img_scale",)),
    **dict.fromkeys(["RandomCrop", "CenterCrop", "RandomCenterCropPad"], ("crop_size",)),
    **dict.fromkeys(["Pad", "BatchFixedSizePad", "CanvasPreprocessor"], ("size",)),
    "RandomAffine": ("border",),
    "CutOut": ("cutout_shape",),
    "BatchResize": ("scale",),
    "BatchSyncRandomResize": ("random_size_range",),
}
_ALBUMENTATIONS_PIXEL_SETTINGS = {
    **dict.fromkeys(["LongestMaxSize", "SmallestMaxSize"], ("max_size",)),
    **dict.fromkeys(["Resize", "RandomCrop", "CenterCrop"], ("height", "width")),
    **dict.fromkeys(["RandomResizedCrop", "RandomSizedBBoxSafeCrop"], ("height", "width", "size")),
    "PadIfNeeded": ("min_height", "min_width"),
}


def type_of(part: Any) -> str:
    """A part's `type` as text, which is empty if it has none."""
    kind = part.get("type", "") if isinstance(part, Mapping) else ""
    return getattr(kind, "__name__", str(kind))


def dicts_in(value: Any) -> Iterator[Any]:
    """Every dict in nested dicts, lists and tuples, the outer ones first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from dicts_in(item)


def datasets_of(config: Any, stage: str) -> list[Any]:
    """The data sets that read a stage's files, from inside any wrappers such as `ConcatDataset`."""
    return _unwrapped((config.get(f"{stage}_dataloader") or {}).get("dataset"))


def is_tested_as_validated(config: Any) -> bool:
    """Whether a test would only repeat a validation of the same weights."""
    parts = ("dataloader", "evaluator")
    return all(config.get(f"test_{part}") == config.get(f"val_{part}") for part in parts)


def _unwrapped(dataset: Any) -> list[Any]:
    if not isinstance(dataset, dict):
        return []
    if "dataset" in dataset:
        return _unwrapped(dataset["dataset"])
    if "datasets" in dataset:
        return [inner for part in dataset["datasets"] for inner in _unwrapped(part)]
    return [dataset]


def image_sizes(pipeline: Any) -> list[Size]:
    """Each size that a step resizes images to, in the steps' order."""
    sizes: list[Any] = []
    for step in dicts_in(pipeline):
        match _known_type(step), step:
            case "FixShapeResize", {"width": width, "height": height}:
                sizes.append((width, height))
            case kind, _ if kind in _RESIZING:
                sizes += step.get("scales") or [step.get("scale")]
    return [_as_size(size) for size in sizes if size]


def _as_size(size: Any) -> Size:
    if isinstance(size, int):
        return size, size
    return _as_size(size[-1]) if isinstance(size[-1], list | tuple) else tuple(size)  # of a range


def inference_size(config: Any) -> Size | None:
    """The size that test images are resized to."""
    return next(iter(image_sizes(datasets_of(config, "test"))), None)


def with_short_side(size: Size, short_side: int) -> Size:
    return _scaled(size, short_side / min(size))


def change_sizes(parts: Any, old: Size, new: Size) -> None:
    """In place, make `new` of the size `old`, and scale every other size in pixels to match."""
    if old == new:
        return
    for step, key in _pixel_settings(parts):
        is_old = isinstance(step[key], list | tuple) and tuple(step[key]) == old
        step[key] = new if is_old else _scaled(step[key], min(new) / min(old))


def _pixel_settings(parts: Any) -> Iterator[tuple[Part, str]]:
    foreign: set[int] = set()  # Albumentations has steps of MMDetection's names
    for step in dicts_in(parts):
        if id(step) in foreign:
            keys = _ALBUMENTATIONS_PIXEL_SETTINGS.get(type_of(step), ())
        elif step.get("crop_type", "absolute").startswith("absolute"):
            keys = _PIXEL_SETTINGS.get(_known_type(step), ())
        else:
            keys = ()
        if _known_type(step) == "Albu":
            foreign.update(map(id, dicts_in(step["transforms"])))
        if keys == ("img_scale",) and "img_scale" not in step:
            step["img_scale"] = inspect.signature(_class_of(step)).parameters["img_scale"].default
        yield from ((step, key) for key in keys if step.get(key) is not None)


def _known_type(step: Part) -> str:
    """The step's type without its scope, or for a user's own step, the one that it extends."""
    names = [base.__name__ for base in inspect.getmro(_class_of(step))]
    known = (name for name in names if name in _PIXEL_SETTINGS)
    return next(known, type_of(step).rpartition(".")[2])


def _class_of(step: Part) -> type:
    # Not `TRANSFORMS.get`, which imports whatever a stored config names.
    TRANSFORMS.import_from_location()
    found = TRANSFORMS.module_dict.get(type_of(step).rpartition(".")[2])
    return found if inspect.isclass(found) else object


def _scaled(sizes: Any, factor: float) -> Any:
    if isinstance(sizes, list | tuple):
        return type(sizes)(_scaled(size, factor) for size in sizes)
    return round(sizes * factor)
