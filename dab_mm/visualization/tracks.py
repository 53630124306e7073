"""Drawing tracks on a clip's frames."""

import colorsys
from collections import deque
from collections.abc import Sequence

import cv2
import numpy as np

TRAIL_FRAMES = 30
_GOLDEN_RATIO = 0.618034  # as a step of hue, it keeps successive ids far apart


class TrackPainter:
    """Draws boxes, ids and trails on the successive BGR frames of one clip."""

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self.classes = classes
        self._feet: deque[dict[int, tuple[int, int]]] = deque(maxlen=TRAIL_FRAMES)

    def paint(
        self, frame: np.ndarray, boxes: np.ndarray, ids: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        picture = frame.copy()
        thickness = max(1, round(min(frame.shape[:2]) / 400))
        self._feet.append({})
        pixels = boxes.clip(-1e5, 1e5).round().astype(int).tolist()
        for (left, top, right, bottom), id, label in zip(pixels, ids.tolist(), labels, strict=True):
            colour = [255 * part for part in colorsys.hsv_to_rgb(id * _GOLDEN_RATIO % 1, 0.8, 1)]
            self._feet[-1][id] = (left + right) // 2, bottom
            trail = np.array([feet[id] for feet in self._feet if id in feet], np.int32)
            cv2.polylines(picture, [trail], False, colour, thickness, cv2.LINE_AA)
            cv2.rectangle(picture, (left, top), (right, bottom), colour, thickness)
            text = f"{self.classes[label]} {id}" if len(self.classes) > 1 else str(id)
            _tag(picture, text, left, top, colour, thickness)
        return picture


def _tag(picture: np.ndarray, text: str, x: int, y: int, colour: list, thickness: int) -> None:
    font = cv2.FONT_HERSHEY_SIMPLEX, 0.4 * thickness
    (width, height), _ = cv2.getTextSize(text, *font, thickness)
    x, y = max(x, 0), max(y, height + 4)
    cv2.rectangle(picture, (x, y - height - 4), (x + width + 4, y), colour, cv2.FILLED)
    cv2.putText(picture, text, (x + 2, y - 2), *font, (0, 0, 0), thickness, cv2.LINE_AA)
