"""From a detector's outputs for one image to its detections."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from dab_mm.inference.resizing import Size


class ScoredBoxes(NamedTuple):
    """N detections, the best first."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom, in pixels
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]

    def select(self, selection: np.ndarray) -> "ScoredBoxes":
        """Those that a mask [N] or indices select."""
        return ScoredBoxes(*(column[selection] for column in self))


class Placement(NamedTuple):
    """Where an image is in the network's input. It starts at the top left."""

    box_unit: Size  # the size of which the network's boxes are fractions
    resized: Size  # the size of the image itself
    scale_factor: tuple[float, float]  # from the pixels that are wanted to the input's


@dataclass(frozen=True)
class Decoding:
    """How a detector's logits and boxes are read.

    Args:
        use_sigmoid: Otherwise the scores are a softmax, whose last logit means "no object".
        max_per_img: So many detections are reported. By default, as many as there are queries.
        nms_iou: Of them, drop those that overlap a better one of their class by more than this.
    """

    use_sigmoid: bool
    max_per_img: int | None = None
    nms_iou: float | None = None

    def __call__(self, logits: np.ndarray, boxes: np.ndarray, placement: Placement) -> ScoredBoxes:
        """From `logits` [Q, C], and `boxes` [Q, 4] as normalised (cx, cy, w, h)."""
        scores, labels, queries = self._top_scores(logits)
        found = ScoredBoxes(_corners_in_pixels(boxes[queries], placement), scores, labels)
        return nms(found, self.nms_iou) if self.nms_iou else found

    def _top_scores(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The best detections' scores, labels and queries, each [N]."""
        limit = len(logits) if self.max_per_img is None else self.max_per_img
        if self.use_sigmoid:  # a query may be reported for several classes
            queries, labels = np.unravel_index(_top_indices(logits.ravel(), limit), logits.shape)
            return sigmoid(logits[queries, labels]), labels, queries
        scores = _softmax(logits)[:, :-1]
        queries = _top_indices(scores.max(1), limit)
        return scores[queries].max(1), scores[queries].argmax(1), queries


def nms(found: ScoredBoxes, max_iou: float) -> ScoredBoxes:
    """Without those that overlap a better one of their class by more than `max_iou`."""
    starts, ends = np.hsplit(found.boxes.astype(float), 2)
    rectangles = np.hstack([starts, ends - starts]).tolist()
    ranks = range(len(rectangles), 0, -1)  # OpenCV would drop a score of 0
    survivors = cv2.dnn.NMSBoxesBatched(rectangles, ranks, found.labels.tolist(), 0, max_iou)
    is_kept = (ends == starts).any(1)  # to OpenCV, any two empty boxes are the same
    is_kept[list(survivors)] = True
    return found.select(is_kept)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))  # importing SciPy's would slow a command's start


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _top_indices(values: np.ndarray, limit: int) -> np.ndarray:
    """Those of the `limit` largest values, the largest first."""
    best = np.sort(np.argpartition(-values, min(limit, len(values)) - 1)[:limit])
    return best[np.argsort(-values[best], kind="stable")]


def _corners_in_pixels(boxes: np.ndarray, placement: Placement) -> np.ndarray:
    box_unit, resized, scale_factor = np.tile(np.array(placement, np.float32), 2)
    centres, sizes = np.hsplit(boxes, 2)
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    return (corners * box_unit).clip(0, resized) / scale_factor
