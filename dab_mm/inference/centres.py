"""Objects as the peaks of TransCenter's heatmap, and what it is told of the previous frame.

A cell is `STRIDE` pixels of the network's input. Positions and lengths have x first.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np

from dab_mm.inference.decoding import sigmoid
from dab_mm.inference.gaussians import draw_gaussians
from dab_mm.inference.placement import FramePlacement

STRIDE = 4
NO_BOXES = np.zeros((0, 4), np.float32)
TEST_CFG: dict[str, Any] = dict(
    max_per_img=300, score_thr=0.1, clip_boxes=False, embeddings_from_backbone=False
)

Shape = tuple[int, int]  # height and width
Array = TypeVar("Array", bound=Any)  # NumPy's, or a tensor that needs gradients or is on a GPU


class Peaks(NamedTuple):
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    cells: np.ndarray  # [N, 2]


def find_peaks(logits: np.ndarray, max_per_img: int, score_thr: float) -> Peaks:
    """The best cells of `logits` [C, h, w] that no neighbour of their class exceeds, best first."""
    neighbourhood = np.ones((3, 3), np.uint8)
    highest = np.array([cv2.dilate(channel, neighbourhood) for channel in logits])
    indices = np.flatnonzero(logits == highest)
    scores = sigmoid(logits.flat[indices])
    (good,) = np.nonzero(scores >= score_thr)
    best = good[np.argsort(-scores[good], kind="stable")[:max_per_img]]
    labels, y, x = np.unravel_index(indices[best], logits.shape)
    return Peaks(scores[best], labels, np.stack([x, y], 1))


def box_centres(cells: Array, regression: Mapping[str, Any]) -> Array:
    """The centres [N, 2], in cells, of the boxes that the head's outputs [N, 2] give at `cells`."""
    if regression.get("box_offset") is None:
        return cells + 0.5
    return cells + regression["subcell_offset"] + regression["box_offset"]


def box_ends(cells: Array, regression: Mapping[str, Any]) -> tuple[Array, Array]:
    """The top left and the bottom right [N, 2] of those boxes, in the input's pixels."""
    centres, half_sizes = box_centres(cells, regression), regression["size"] / 2
    return STRIDE * (centres - half_sizes), STRIDE * (centres + half_sizes)


def centres_of(corners: Array) -> Array:
    """From [N, 4] to [N, 2]."""
    return (corners[:, :2] + corners[:, 2:]) / 2


def clipped(corners: np.ndarray, shape: Shape) -> np.ndarray:
    """The parts of the boxes at `corners` [N, 4] that lie within `shape`."""
    return corners.clip(0, np.array([shape[1], shape[0]] * 2, corners.dtype))


def clipped_boxes(corners: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The centres and the sizes [N, 2] of those parts."""
    inside = clipped(corners, shape)
    return centres_of(inside), inside[:, 2:] - inside[:, :2]


def in_pixels(shape: Shape) -> Shape:
    return shape[0] * STRIDE, shape[1] * STRIDE


def frame_heatmap(logits: np.ndarray, placement: FramePlacement) -> np.ndarray:
    """The best score of any class in `logits` [C, h, w], at the cells that show the frame."""
    left, top, right, bottom = (edge // STRIDE for edge in placement.box)
    best = logits[:, top : bottom + 1, left : right + 1].max(0)
    return (1 + np.tanh(best / 2)) / 2  # a quick sigmoid, which is precise enough for a picture


def heatmap_of(corners: np.ndarray, shape: Shape) -> np.ndarray:
    """Version 1's `previous_heatmap` [1, h, w], of tracks at `corners` [N, 4] in the input."""
    centres, box_sizes = clipped_boxes(corners, in_pixels(shape))
    is_visible = (box_sizes > 0).all(1)
    return draw_previous_centres(centres[is_visible], box_sizes[is_visible], shape)


def draw_previous_centres(centres: np.ndarray, box_sizes: np.ndarray, shape: Shape) -> np.ndarray:
    """It has one channel for all classes, and is drawn in pixels and sampled at every cell."""
    return draw_gaussians(centres, box_sizes, np.zeros(len(centres), int), (1, *shape), STRIDE)


def query_cells(corners: np.ndarray, input_shape: Shape) -> np.ndarray:
    """Version 2's `previous_centres` [N, 2], of tracks at `corners` [N, 4] in the input."""
    last_pixel = np.array(input_shape[::-1], corners.dtype) - 1
    return centres_of(corners).clip(0, last_pixel) / STRIDE


def query_points(cells: Array, sides: Array) -> Array:
    """Those `cells`, moved onto a map whose width and height are `sides`, as shares of it."""
    return cells.clip(min=0).clip(max=sides - 1) / sides


def shifts_to(cells: np.ndarray, corners: np.ndarray, placement: FramePlacement) -> np.ndarray:
    """From the middle of each of a frame's boxes [N, 4] to one of `cells` [N, 2], in its pixels."""
    return placement.to_frame(STRIDE * cells) - centres_of(corners)
