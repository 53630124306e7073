"""The size of the training images as they are stored, to which inference compares its own."""

import math
from typing import Any

from mmdet.structures import TrackDataSample
from mmengine.runner import Runner

IMAGES_MEASURED = 200
_SIZES = "image_sizes"  # in the message hub, where a resumed run finds them


def measure_images(runner: Runner, batch: dict[str, Any]) -> None:
    """Note the sizes of the run's first images. Not every data set lists them."""
    sizes = runner.message_hub.get_info(_SIZES, [])
    if len(sizes) < IMAGES_MEASURED:
        samples = (s[0] if isinstance(s, TrackDataSample) else s for s in batch["data_samples"])
        shapes = [sample.ori_shape for sample in samples if "ori_shape" in sample]
        runner.message_hub.update_info(_SIZES, sizes + [(max(s), min(s)) for s in shapes])


def usual_image_size(runner: Runner) -> tuple[int, int] | None:
    """The long and the short side of the median image."""
    sizes = sorted(runner.message_hub.get_info(_SIZES, []), key=math.prod)
    return sizes[len(sizes) // 2] if sizes else None
