"""Comparing boxes, given as (cx, cy, w, h), and matching them."""

import numpy as np
from scipy.optimize import linear_sum_assignment

BOX_EXPANSION = 1.3


def xyxy_to_cxcywh(corners: np.ndarray) -> np.ndarray:
    """From `corners` [N, 4] to boxes [N, 4]."""
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def iou(boxes: np.ndarray, others: np.ndarray, expansion: float = 1.0) -> np.ndarray:
    """The IoU [N, M] of `boxes` [N, 4] and `others` [M, 4], their sides times `expansion`."""
    first, second = boxes.T[:, :, None], others.T[:, None]
    first_sides, second_sides = first[2:] * expansion, second[2:] * expansion
    distances = abs(first[:2] - second[:2])
    overlaps = (first_sides + second_sides) / 2 - distances
    shorter_sides = np.minimum(first_sides, second_sides)
    width, height = np.maximum(np.minimum(overlaps, shorter_sides), 0)
    intersections = width * height
    areas = first_sides[0] * first_sides[1] + second_sides[0] * second_sides[1]
    return intersections / (areas - intersections)


def height_weighted_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The IoU [N, M] of expanded boxes, times the squared ratio of their heights.

    It is more lenient than IoU about position, and stricter about height, which shows distance.
    """
    ratios = boxes[:, 3, None] / others[:, 3]
    return iou(boxes, others, BOX_EXPANSION) * np.minimum(ratios, 1 / ratios) ** 2


def hungarian_match(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the pairs with the highest total of `gains` [N, M].

    Only pairs of positive gain are matched.
    """
    rows, columns = linear_sum_assignment(np.maximum(gains, 0), maximize=True)
    is_positive = gains[rows, columns] > 0
    return rows[is_positive], columns[is_positive]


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
