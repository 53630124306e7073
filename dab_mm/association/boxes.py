"""Comparing boxes, given as (cx, cy, w, h), and matching them."""

import numpy as np
from scipy.optimize import linear_sum_assignment

UNMATCHED = -1
BOX_EXPANSION = 1.3


def xyxy_to_cxcywh(corners: np.ndarray) -> np.ndarray:
    """From `corners` [N, 4] to boxes [N, 4]."""
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def cxcywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """From `boxes` [N, 4] to corners [N, 4]."""
    centres, half_sides = boxes[:, :2], boxes[:, 2:] / 2
    return np.hstack([centres - half_sides, centres + half_sides])


def moved(boxes: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """`boxes` [N, 4] with `shifts` [N, 2] added to their centres."""
    return np.hstack([boxes[:, :2] + shifts, boxes[:, 2:]])


def areas(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2] * boxes[:, 3]


def intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The area [N, M] that each of `boxes` [N, 4] shares with each of `others` [M, 4]."""
    first, second = boxes.T[:, :, None], others.T[:, None]
    overlaps = (first[2:] + second[2:]) / 2 - abs(first[:2] - second[:2])
    shorter_sides = np.minimum(first[2:], second[2:])
    width, height = np.maximum(np.minimum(overlaps, shorter_sides), 0)
    return width * height


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The IoU [N, M] of `boxes` [N, 4] and `others` [M, 4]."""
    shared = intersections(boxes, others)
    return shared / (areas(boxes)[:, None] + areas(others) - shared)


def height_weighted_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The IoU [N, M] of expanded boxes, times the squared ratio of their heights.

    It is more lenient than IoU about position, and stricter about height, which shows distance.
    """
    expansion = np.array([1, 1, BOX_EXPANSION, BOX_EXPANSION])
    ratios = boxes[:, 3, None] / others[:, 3]
    return iou(boxes * expansion, others * expansion) * np.minimum(ratios, 1 / ratios) ** 2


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
