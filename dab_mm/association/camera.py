"""How far the picture has shifted since the previous frame."""

import cv2
import numpy as np

THUMBNAIL_SIZE = (128, 96)  # width and height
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
        self._previous: np.ndarray | None = None
        self._previous_corners = np.zeros((0, 4))

    def shift(self, image: np.ndarray, corners: np.ndarray) -> np.ndarray:
        """The shift (x, y) in pixels, of a BGR `image` with objects at `corners` [M, 4]."""
        scale = np.divide(THUMBNAIL_SIZE, image.shape[1::-1])
        corners = corners * np.tile(scale, 2)
        previous, current = self._previous, _thumbnail(image)
        background = _outside(np.vstack([self._previous_corners, corners]))
        self._previous, self._previous_corners = current, corners
        if previous is None:
            return np.zeros(2)
        change = _changed_pixels(previous, current, background)
        if change <= MIN_CHANGED_SHARE * cv2.countNonZero(background):
            return np.zeros(2)
        (x, y), _ = cv2.phaseCorrelate(_windowed(previous), _windowed(current))
        matrix = np.array([[1, 0, x], [0, 1, y]])
        # Where new ground has come into view, the shift explains nothing.
        aligned = cv2.warpAffine(
            previous, matrix, THUMBNAIL_SIZE, previous.copy(), borderMode=cv2.BORDER_TRANSPARENT
        )
        if _changed_pixels(aligned, current, background) > MAX_REMAINING_CHANGE * change:
            return np.zeros(2)  # a cut, a change of light, or a large object that moves
        return np.array([x, y]) / scale


def _thumbnail(image: np.ndarray) -> np.ndarray:
    """Each pixel is the mean of 16, because averaging a whole frame takes milliseconds."""
    sampled = cv2.resize(image, [2 * side for side in THUMBNAIL_SIZE])
    return cv2.resize(cv2.cvtColor(sampled, cv2.COLOR_BGR2GRAY), THUMBNAIL_SIZE)


def _outside(corners: np.ndarray) -> np.ndarray:
    mask = np.ones(THUMBNAIL_SIZE[::-1], np.uint8)
    for left, top, right, bottom in corners.clip(0, max(THUMBNAIL_SIZE)).astype(int).tolist():
        mask[top : bottom + 1, left : right + 1] = 0
    return mask


def _changed_pixels(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> int:
    return cv2.countNonZero((cv2.absdiff(first, second) > NOISE_LEVEL) & mask)


def _windowed(thumbnail: np.ndarray) -> np.ndarray:
    return (thumbnail - np.float32(thumbnail.mean())) * _WINDOW
