"""Steps for the frames of a clip. All but the packing go inside a `TransformBroadcaster`."""

from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmcv.transforms.utils import cache_randomness
from mmdet.datasets import transforms
from mmdet.structures.bbox import HorizontalBoxes

from dab_mm.inference.placement import letterbox
from dab_mm.inference.resizing import Resizing
from dab_mm.registry import TRANSFORMS

Results = dict[str, Any]

# The principal components of ImageNet's colours (Krizhevsky et al.), each times its eigenvalue.
_LIGHTING_BGR = np.array(
    [[-0.5836, -0.6948, 0.4203], [-0.5808, -0.0045, -0.8140], [-0.5675, 0.7192, 0.4009]]
) * (0.2175, 0.0188, 0.0045)
_GREY_BGR = np.array([0.114, 0.587, 0.299])


@TRANSFORMS.register_module()
class LoadTrackAnnotations(BaseTransform):
    """Loads the boxes, and as each box's "label" the pair of its label and its id.

    Every stock transform keeps the labels with their boxes, while several forget the ids.
    `PackTrackInputs` takes the pairs apart again.
    """

    def transform(self, results: Results) -> Results:
        def column(*keys: str, dtype: type) -> np.ndarray:
            return np.array([[row[key] for key in keys] for row in results["instances"]], dtype)

        results["gt_bboxes"] = HorizontalBoxes(column("bbox", dtype=np.float32).reshape(-1, 4))
        results["gt_ignore_flags"] = column("ignore_flag", dtype=bool).reshape(-1)
        results["gt_bboxes_labels"] = column("bbox_label", "instance_id", dtype=int).reshape(-1, 2)
        return results


@TRANSFORMS.register_module()
class PackTrackInputs(transforms.PackTrackInputs):
    def __init__(self, meta_keys: tuple[str, ...] = ()) -> None:
        usual = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "content_box")
        of_clips = ("frame_id", "video_id", "ori_video_length")
        super().__init__(tuple(meta_keys), (*usual, "padding", *of_clips))

    def transform(self, results: Results) -> Results:
        if "gt_bboxes" in results:
            pairs = results["gt_bboxes_labels"]
            results = {
                **results,
                "gt_bboxes": [boxes.tensor.numpy() for boxes in results["gt_bboxes"]],
                "gt_bboxes_labels": [frame[:, 0] for frame in pairs],
                "gt_instances_ids": [frame[:, 1] for frame in pairs],
            }
        return super().transform(results)


@TRANSFORMS.register_module()
class Letterbox(BaseTransform):
    """Fits the frame into a black canvas of `scale`, (width, height).

    Its `content_box` tells the model where the picture is, so no later step but `RandomWarp`
    may move the picture.

    Args:
        zoom: The spread and limit of a random change of scale.
        shift: The spread of a random shift, as a share of the canvas; twice that is the limit.
        shift_per_axis: Take that share of each side, rather than of the longer one.
        perturbation: The spread of a further zoom and shift, which is never shared, for a frame
            that only simulates a previous one.
        centred: Centre the picture on both axes. Otherwise it lies at the left edge.
    """

    def __init__(
        self,
        scale: tuple[int, int],
        zoom: float = 0.0,
        shift: float = 0.0,
        shift_per_axis: bool = False,
        perturbation: float = 0.05,
        interpolation: str = "bilinear",
        centred: bool = False,
    ) -> None:
        self.canvas = np.array(scale)
        self.resizing = Resizing("Letterbox", scale, interpolation=interpolation, centred=centred)
        self.zoom, self.shift, self.shift_per_axis = zoom, shift, shift_per_axis
        self.perturbation = perturbation

    @cache_randomness
    def _draw_view(self) -> tuple[float, np.ndarray]:
        if not (self.zoom or self.shift):
            return 1.0, np.zeros(2)
        sides = self.canvas if self.shift_per_axis else self.canvas.max()
        return 1 + _normal(1, self.zoom, limit=1)[0], _normal(2, self.shift, limit=2) * sides

    def transform(self, results: Results) -> Results:
        view, shift = self._draw_view()  # the size and the place of what the canvas shows
        if results.get("simulated"):
            shift = shift + _normal(2, self.perturbation, limit=2) * self.canvas * view
            view *= 1 + _normal(1, self.perturbation, limit=1)[0]

        results["img"], placement = letterbox(results["img"], self.resizing, view, shift)
        results["img_shape"] = results["img"].shape[:2]
        results["content_box"] = placement.content_box(tuple(self.canvas))
        results["scale_factor"] = placement.scale
        if "gt_bboxes" in results:
            results["gt_bboxes"].rescale_(placement.scale)
            results["gt_bboxes"].translate_(placement.box[:2])
        return results


def _normal(count: int, spread: float, limit: float) -> np.ndarray:
    return spread * np.random.randn(count).clip(-limit, limit)


@TRANSFORMS.register_module()
class RandomWarp(BaseTransform):
    """Rotates, scales, shifts and shears the canvas of `Letterbox`, and gives it a `padding` mask.

    All draws are uniform. A frame that only simulates a previous one gets a warp of its own.

    Args:
        rotation: The limit in degrees, as is `shear`.
        zooms: The range of the change of scale.
        shift: The limit, as a share of the canvas's height along x and of its width along y.
        min_side: A box is dropped unless both its sides end up longer than this, and their ratio
            below `max_aspect`.
    """

    def __init__(
        self,
        rotation: float = 5.0,
        zooms: tuple[float, float] = (0.7, 1.2),
        shift: float = 0.1,
        shear: float = 2.0,
        min_side: float = 4.0,
        max_aspect: float = 10.0,
    ) -> None:
        self.rotation, self.zooms, self.shift, self.shear = rotation, zooms, shift, shear
        self.min_side, self.max_aspect = min_side, max_aspect

    def _draw_warp(self, height: int, width: int) -> tuple[np.ndarray, float]:
        """A matrix [2, 3], and its rotation in degrees."""
        angle = np.random.uniform(-self.rotation, self.rotation)
        zoom = np.random.uniform(*self.zooms)
        matrix: np.ndarray = cv2.getRotationMatrix2D((width / 2, height / 2), angle, zoom)
        matrix[:, 2] += np.random.uniform(-self.shift, self.shift, 2) * (height, width)
        shear_x, shear_y = np.tan(np.radians(np.random.uniform(-self.shear, self.shear, 2)))
        return np.array([[1, shear_x], [shear_y, 1]]) @ matrix, angle

    @cache_randomness
    def _draw_shared_warp(self, height: int, width: int) -> tuple[np.ndarray, float]:
        return self._draw_warp(height, width)

    def transform(self, results: Results) -> Results:
        height, width = results["img"].shape[:2]
        matrix, angle = self._draw_shared_warp(height, width)
        if results.get("simulated"):
            matrix, angle = self._draw_warp(height, width)

        left, top, right, bottom = results.get("content_box", (0, 0, width, height))
        content = np.zeros((height, width), np.uint8)
        content[top:bottom, left:right] = 1
        results["padding"] = cv2.warpAffine(content, matrix, (width, height)) == 0
        results["img"] = cv2.warpAffine(results["img"], matrix, (width, height))

        boxes = results["gt_bboxes"]
        boxes.project_(np.vstack([matrix, (0, 0, 1)]))
        boxes.resize_((np.cos(np.radians(angle)) ** 0.5,) * 2)  # a rotated box's hull is too large
        short_sides, long_sides = boxes.cxcywh[:, 2:].sort(1).values.unbind(1)
        is_usable = (short_sides > self.min_side) & (long_sides < self.max_aspect * short_sides)
        is_kept = (is_usable & boxes.is_inside((height, width))).numpy()
        for key in ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags"):
            results[key] = results[key][is_kept]
        return results


@TRANSFORMS.register_module()
class RandomColor(BaseTransform):
    """Changes brightness, contrast, saturation and lighting, for each frame on its own."""

    def __init__(self, prob: float = 0.2, amount: float = 0.4, lighting: float = 0.1) -> None:
        self.prob, self.amount, self.lighting = prob, amount, lighting

    def transform(self, results: Results) -> Results:
        if np.random.rand() < self.prob:
            brightness, contrast, saturation = 1 + np.random.uniform(-self.amount, self.amount, 3)
            mean_grey = _GREY_BGR @ cv2.mean(results["img"])[:3]
            mixing = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _GREY_BGR)
            light = 255 * _LIGHTING_BGR @ np.random.normal(0, self.lighting, 3)
            offset = brightness * (1 - contrast) * mean_grey + light
            results["img"] = cv2.transform(results["img"], np.column_stack([mixing, offset]))
        return results


@TRANSFORMS.register_module()
class RandomBlur(BaseTransform):
    def __init__(self, prob: float = 0.1, size: int = 11, sigmas: tuple = (2.0, 5.0)) -> None:
        self.prob, self.size, self.sigmas = prob, size, sigmas

    @cache_randomness
    def _draw_sigma(self) -> float | None:
        return np.random.uniform(*self.sigmas) if np.random.rand() < self.prob else None

    def transform(self, results: Results) -> Results:
        if sigma := self._draw_sigma():
            results["img"] = cv2.GaussianBlur(results["img"], (self.size, self.size), sigma)
        return results
