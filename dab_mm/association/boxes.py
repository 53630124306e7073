"""Comparing boxes, given as (cx, cy, w, h), and matching them."""

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

UNMATCHED = -1
LEAST_LENIENCE, MOST_LENIENCE = 1.3, 3.0

_CORNERS_TO_BOX = np.kron([[0.5, -1], [0.5, 1]], np.eye(2))


def xyxy_to_cxcywh(corners: np.ndarray) -> np.ndarray:
    """From `corners` [N, 4] to boxes [N, 4]."""
    return corners @ _CORNERS_TO_BOX


def moved(boxes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """`boxes` [N, 4] with `shifts` [N, 2] added to their centres."""
    return np.hstack([boxes[:, :2] + shifts, boxes[:, 2:]])


def areas(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2] * boxes[:, 3]


def intersections(boxes: np.ndarray, others: np.ndarray, lenience: Any = 1.0) -> np.ndarray:
    """The area [N, M] that each of `boxes` [N, 4] shares with each of `others` [M, 4].

    The distances between their centres are first divided by `lenience`, a number or [2, N, 1].
    """
    first, second = boxes.T.copy()[:, :, None], others.T.copy()[:, None]
    overlaps = (first[2:] + second[2:]) / 2 - abs(first[:2] - second[:2]) / lenience
    sides = np.maximum(np.minimum(overlaps, np.minimum(first[2:], second[2:])), 0)
    return sides[0] * sides[1]


def iou(boxes: np.ndarray, others: np.ndarray, lenience: Any = 1.0) -> np.ndarray:
    """The IoU [N, M] of `boxes` [N, 4] and `others` [M, 4]. See `intersections` for `lenience`."""
    shared = intersections(boxes, others, lenience)
    return shared / (areas(boxes)[:, None] + areas(others) - shared)


def lenient_iou(
    boxes: np.ndarray, others: np.ndarray, uncertainties: np.ndarray | float
) -> np.ndarray:
    """An IoU [N, M] that is lenient about position, and strict about height, which shows distance.

    It grows more lenient with the `uncertainties` [N, 2] of the centres, as shares of the sides.
    """
    lenience = np.minimum(LEAST_LENIENCE + uncertainties, MOST_LENIENCE).T[..., None]
    ratios = boxes[:, 3, None] / others[:, 3]
    return iou(boxes, others, lenience) * np.minimum(ratios, 1 / ratios) ** 3


def generalised_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The GIoU [N, M] of `boxes` [N, 4] and `others` [M, 4]."""
    first, second = boxes.T[:, :, None], others.T[:, None]
    spans = (first[2:] + second[2:]) / 2 + abs(first[:2] - second[:2])
    hulls = np.maximum(spans, np.maximum(first[2:], second[2:])).prod(0)
    shared = intersections(boxes, others)
    unions = areas(boxes)[:, None] + areas(others) - shared
    return shared / unions - (hulls - unions) / hulls


def greedy_match(boxes: np.ndarray, is_candidate: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `boxes` [N, 4] are taken, [N], when each of `others` [M, 4] in turn takes the
    remaining candidate that overlaps it most.
    """
    remaining = is_candidate.copy()
    has_area = (others[:, 2:] > 0).all(1)
    for overlaps in iou(others[has_area], boxes):
        remaining_overlaps = overlaps * remaining
        if remaining_overlaps.any():
            remaining[remaining_overlaps.argmax()] = False
    return is_candidate & ~remaining


class Matching:
    """Pairs N tracks with M detections, in passes."""

    def __init__(self, num_tracks: int, num_detections: int) -> None:
        self.tracks = np.full(num_detections, UNMATCHED)  # each detection's
        self.is_track_free = np.ones(num_tracks, bool)
        self.is_detection_free = np.ones(num_detections, bool)

    def best_pairs(
        self, gains: np.ndarray, of_tracks: np.ndarray, of_detections: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tracks and detections of the pairs with the highest total of `gains` [N, M].

        Only those take part that are free and in the masks [N] and [M]. A pair's gain is positive.
        """
        rows = (of_tracks & self.is_track_free).nonzero()[0]
        columns = (of_detections & self.is_detection_free).nonzero()[0]
        if not (len(rows) and len(columns)):
            return rows[:0], columns[:0]
        gains = np.maximum(gains[rows[:, None], columns], 0)
        best = linear_sum_assignment(gains, maximize=True)
        is_positive = gains[best] > 0
        return rows[best[0][is_positive]], columns[best[1][is_positive]]

    def add(self, tracks: np.ndarray, detections: np.ndarray) -> None:
        self.tracks[detections] = tracks
        self.is_track_free[tracks] = self.is_detection_free[detections] = False

    def match(self, gains: np.ndarray, of_tracks: np.ndarray, of_detections: np.ndarray) -> None:
        """Add the `best_pairs`."""
        self.add(*self.best_pairs(gains, of_tracks, of_detections))

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The matched tracks, and their detections in rising order."""
        detections = (~self.is_detection_free).nonzero()[0]
        return self.tracks[detections], detections
