"""How far the picture has shifted since the previous frame."""

from functools import cached_property

import cv2
import numpy as np

PROBE_SIZE = (24, 18)  # width and height; enough pixels to see that a camera stands still
THUMBNAIL_SIZE = (128, 96)
NOISE_LEVEL = 8  # grey levels
MIN_CHANGED_SHARE = 0.02  # of the background; with fewer changed pixels, the camera stood still
MAX_REMAINING_CHANGE = 0.7  # a true shift explains more of the background's change than this leaves
MIN_TRACKS_FOR_CAMERA_MOTION = 3

_WINDOW = cv2.createHanningWindow(THUMBNAIL_SIZE, cv2.CV_32F)


def shared_shift(residuals: np.ndarray) -> np.ndarray:
    """The shift (x, y) that the active tracks' `residuals` [N, 2] share, which is the camera's."""
    count = len(residuals)
    if count < MIN_TRACKS_FOR_CAMERA_MOTION:
        return np.zeros(2)
    ordered = np.sort(residuals, 0)  # np.median takes ten times as long on a few rows
    return (ordered[count // 2] + ordered[(count - 1) // 2]) / 2


class CameraMotion:
    """Phase correlation of thumbnails, checked on the background."""

    def __init__(self) -> None:
        self._previous: _View | None = None

    def shift(self, image: np.ndarray, corners: np.ndarray) -> np.ndarray:
        """The shift (x, y) in pixels, of a BGR `image` with objects at `corners` [M, 4].

        The image is read again at the next call, so it must not be overwritten until then.
        """
        previous, current = self._previous, _View(image, corners)
        self._previous = current
        if previous is None:
            return np.zeros(2)
        changed, compared = _change(previous.probe, current.probe, [previous, current])
        if changed <= MIN_CHANGED_SHARE * compared:
            return np.zeros(2)
        (x, y), _ = cv2.phaseCorrelate(_windowed(previous.thumbnail), _windowed(current.thumbnail))
        # Where new ground has come into view, the shift explains nothing.
        aligned, matrix = previous.thumbnail.copy(), np.array([[1, 0, x], [0, 1, y]])
        cv2.warpAffine(
            previous.thumbnail, matrix, THUMBNAIL_SIZE, aligned, borderMode=cv2.BORDER_TRANSPARENT
        )
        changed, _ = _change(previous.thumbnail, current.thumbnail, [previous, current])
        remaining, _ = _change(aligned, current.thumbnail, [previous, current])
        if remaining >= MAX_REMAINING_CHANGE * changed:
            return np.zeros(2)  # a cut, a change of light, or a large object that moves
        return np.array([x, y]) * image.shape[1::-1] / THUMBNAIL_SIZE


class _View:
    def __init__(self, image: np.ndarray, corners: np.ndarray) -> None:
        self._image = image
        self.corners = (corners / (image.shape[1::-1] * 2)).clip(0, 1)  # as shares of the sides
        self.probe = cv2.resize(image, PROBE_SIZE, interpolation=cv2.INTER_NEAREST)[..., 1]

    @cached_property
    def thumbnail(self) -> np.ndarray:
        """Each pixel is the mean of 16, because averaging a whole frame takes milliseconds."""
        sampled = cv2.resize(self._image, [2 * side for side in THUMBNAIL_SIZE])
        return cv2.resize(cv2.cvtColor(sampled, cv2.COLOR_BGR2GRAY), THUMBNAIL_SIZE)


def _change(first: np.ndarray, second: np.ndarray, views: list[_View]) -> tuple[int, int]:
    """How many pixels differ outside the objects of `views`, and how many lie there."""
    background = np.ones(first.shape, bool)
    corners = np.concatenate([view.corners for view in views]) * (first.shape[::-1] * 2)
    for left, top, right, bottom in corners.astype(int).tolist():
        background[top : bottom + 1, left : right + 1] = False
    differs = cv2.absdiff(first, second) > NOISE_LEVEL
    return int(np.count_nonzero(differs & background)), int(np.count_nonzero(background))


def _windowed(thumbnail: np.ndarray) -> np.ndarray:
    return (thumbnail - np.float32(thumbnail.mean())) * _WINDOW
