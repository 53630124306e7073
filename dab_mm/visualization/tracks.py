"""Drawing tracks on a clip's frames."""

from collections import deque
from collections.abc import Sequence

import cv2
import numpy as np

from dab_mm.visualization.boxes import as_pixels, colour_of, draw_box, line_width
from dab_mm.visualization.lettering import class_caption

TRAIL_FRAMES = 30


class TrackPainter:
    """Draws boxes, ids and trails on the successive BGR frames of one clip."""

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self.classes = classes
        self._feet: deque[dict[int, list[int]]] = deque(maxlen=TRAIL_FRAMES)

    def paint(
        self, frame: np.ndarray, boxes: np.ndarray, ids: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        picture = frame.copy()
        feet = np.column_stack([boxes[:, ::2].mean(1), boxes[:, 3]])
        self._feet.append(dict(zip(ids.tolist(), as_pixels(feet), strict=True)))
        for box, id, label in zip(boxes, ids.tolist(), labels, strict=True):
            trail = np.array([earlier[id] for earlier in self._feet if id in earlier], np.int32)
            cv2.polylines(picture, [trail], False, colour_of(id), line_width(picture), cv2.LINE_AA)
            text = str(id)
            if len(self.classes) > 1:
                text = f"{class_caption(self.classes[label], label)} {id}"
            draw_box(picture, box, colour_of(id), text)
        return picture
