"""Comparing boxes, given as (cx, cy, w, h), and pairing them."""

import numpy as np
from scipy.optimize import linear_sum_assignment

_MARGIN = 1.3


def centred(corners: np.ndarray) -> np.ndarray:
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def iou(first: np.ndarray, second: np.ndarray, enlarged: float = 1.0) -> np.ndarray:
    """[N, 4] and [M, 4] to [N, M]."""
    ours, theirs = first.T[:, :, None], second.T[:, None]
    our_sides, their_sides = ours[2:] * enlarged, theirs[2:] * enlarged
    reach = (our_sides + their_sides) / 2 - abs(ours[:2] - theirs[:2])
    width, height = np.maximum(np.minimum(reach, np.minimum(our_sides, their_sides)), 0)
    areas = our_sides[0] * our_sides[1] + their_sides[0] * their_sides[1]
    return width * height / (areas - width * height)


def resemblance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Like IoU, but more lenient about place, and stricter about height, which shows distance."""
    ratio = first[:, 3, None] / second[:, 3]
    return iou(first, second, _MARGIN) * np.minimum(ratio, 1 / ratio) ** 2


def best_pairs(gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the pairs with the highest total gain. A pair's must be positive."""
    rows, columns = linear_sum_assignment(np.maximum(gains, 0), maximize=True)
    worthwhile = gains[rows, columns] > 0
    return rows[worthwhile], columns[worthwhile]


def claimed(boxes: np.ndarray, available: np.ndarray, claimants: np.ndarray) -> np.ndarray:
    """Which `boxes` are taken when each claimant in turn takes the available one that fits best."""
    left = available.copy()
    for overlaps in iou(claimants[(claimants[:, 2:] > 0).all(1)], boxes):
        if (overlaps * left).any():
            left[(overlaps * left).argmax()] = False
    return available & ~left
