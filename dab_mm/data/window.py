"""Training on a part of each image, so that a step costs the same at any resolution."""

import numpy as np
import torch
from mmcv.transforms import BaseTransform

from dab_mm.registry import TRANSFORMS


@TRANSFORMS.register_module()
class RandomWindow(BaseTransform):
    """Crops a square of `side` pixels. It mostly holds a random object, and grows to fit that.

    Each class in the image is as likely to be chosen, however many objects it has.

    Args:
        on_object: How often an object is chosen. Other windows lie anywhere.
        min_visible: A box with less than this share of its area in the window is removed.
    """

    def __init__(self, side: int, on_object: float = 0.8, min_visible: float = 0.3) -> None:
        self.side, self.on_object, self.min_visible = side, on_object, min_visible

    def transform(self, results: dict) -> dict:
        boxes, labels = results["gt_bboxes"], results["gt_bboxes_labels"]
        image_size = np.array(results["img"].shape[1::-1])
        if len(labels) and np.random.rand() < self.on_object:
            chosen = np.random.choice(np.flatnonzero(labels == np.random.choice(np.unique(labels))))
            start, end = boxes.tensor[chosen].view(2, 2).numpy().astype(int).clip(0, image_size)
            size = np.maximum(end - start, self.side).clip(max=image_size)
            first, last = np.maximum(end - size, 0), np.minimum(start, image_size - size)
        else:
            size = np.minimum(self.side, image_size)
            first, last = np.zeros(2, int), image_size - size
        (left, top), (width, height) = np.random.randint(first, last + 1).tolist(), size.tolist()

        whole_areas = boxes.areas
        boxes.translate_([-left, -top])
        boxes.clip_((height, width))
        kept = torch.gt(boxes.areas, self.min_visible * whole_areas).numpy()
        for key in ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags"):
            results[key] = results[key][kept]
        results["img"] = results["img"][top : top + height, left : left + width]
        results["img_shape"] = height, width
        return results
