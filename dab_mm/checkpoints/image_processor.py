"""The settings of transformers' image processor for DETR, as changes to one of our configs."""

import re
from typing import Any

import numpy as np

Settings = dict[str, Any]

_DEFAULTS: Settings = dict(
    size=dict(shortest_edge=800, longest_edge=1333),
    resample=2,
    rescale_factor=1 / 255,
    image_mean=[0.485, 0.456, 0.406],
    image_std=[0.229, 0.224, 0.225],
    do_resize=True,
    do_rescale=True,
    do_normalize=True,
)
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by `resample`


def follow_processor(config: dict[str, Any], stored: Settings) -> None:
    """Make `config` prepare images as the processor does. Raises ValueError where it can't."""
    kind = stored.get("image_processor_type") or stored.get("feature_extractor_type") or "Detr"
    if not re.match("(Conditional|Deformable)?Detr", kind):
        raise ValueError(f"it is a {kind}, not DETR's")
    settings = _DEFAULTS | {name: value for name, value in stored.items() if value is not None}
    config["model"]["data_preprocessor"].update(**_normalisation(settings), **_padding(settings))

    resize = _resize(settings)
    if resize == _resize(_DEFAULTS):  # COCO's size, which our configs have
        return
    pipeline = [resize if step["type"] == "Resize" else step for step in config["test_pipeline"]]
    config["test_pipeline"] = pipeline
    for loader in ("val_dataloader", "test_dataloader"):
        config[loader]["dataset"]["pipeline"] = pipeline


def _normalisation(settings: Settings) -> Settings:
    """The mean and the standard deviation of pixels from 0 to 255."""
    factor = settings["rescale_factor"] if settings["do_rescale"] else 1
    mean, std = settings["image_mean"], settings["image_std"]
    if not settings["do_normalize"]:
        mean, std = 0, 1
    mean, std = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
    if not (factor > 0 and std.all()):
        raise ValueError("its rescale_factor or image_std is 0")
    return dict(mean=(mean / factor).round(9).tolist(), std=(std / factor).round(9).tolist())


def _padding(settings: Settings) -> Settings:
    pads = settings.get("do_pad", settings.get("pad_and_return_pixel_mask", True))
    if not (pads and "pad_size" in settings):
        return {}
    match settings["pad_size"]:
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            size = width, height
        case int(side):
            size = side, side
        case unknown:
            raise ValueError(f"its pad_size is {unknown}")
    # When it converts training boxes to shares, it makes them shares of the padded image.
    converts = settings.get("do_convert_annotations", settings["do_normalize"])
    return dict(type="dab_mm.CanvasPreprocessor", size=size, boxes_on_canvas=converts)


def _resize(settings: Settings) -> Settings:
    if not settings["do_resize"]:
        return dict(type="Resize", scale_factor=1.0, keep_ratio=True)
    size = settings["size"]
    if isinstance(size, int):
        size = dict(shortest_edge=size, longest_edge=settings.get("max_size", 1333))
    match size:
        case {"shortest_edge": int(short), "longest_edge": int(long)}:
            step = dict(type="Resize", scale=(long, min(short, long)), keep_ratio=True)
        case {"max_height": int(height), "max_width": int(width)}:
            step = dict(type="dab_mm.ResizeWithin", scale=(width, height))
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            step = dict(type="Resize", scale=(width, height), keep_ratio=False)
        case _:
            raise ValueError(f"its size is {size}")
    if settings["resample"] not in range(len(_INTERPOLATIONS)):
        raise ValueError(f"its resample is {settings['resample']}")
    # Unlike OpenCV, Pillow smooths an image that it shrinks.
    return dict(step, backend="pillow", interpolation=_INTERPOLATIONS[settings["resample"]])
