"""What an association takes and gives in each frame. M counts the detections."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from dab_mm.association.boxes import moved, xyxy_to_cxcywh

DEFAULT_FRAME_RATE = 30.0


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame's detections, and whatever else is known of it. All lengths are in its pixels."""

    corners: np.ndarray  # [M, 4]: left, top, right, bottom
    scores: np.ndarray  # [M]
    labels: np.ndarray  # [M]
    embeddings: np.ndarray | None = None  # [M, D], of any scale
    displacements: np.ndarray | None = None  # [M, 2]: back to each centre in the previous frame
    track_displacements: dict[int, np.ndarray] | None = None  # by id: forwards to this frame
    previous_centres: np.ndarray | None = None  # [N, 2]: where those start, for drawing them
    heatmap: np.ndarray | None = None  # [h, w]: TransCenter's scores, also for drawing
    public_corners: np.ndarray | None = None  # [P, 4]: if given, tracks start only at these
    image: np.ndarray | None = None  # [H, W, 3], BGR
    size: tuple[int, int] | None = None  # height and width
    frame_rate: float = DEFAULT_FRAME_RATE
    elapsed_frames: int = 1  # since the previous frame

    @property
    def has_displacements(self) -> bool:
        return bool(self.track_displacements) or self.displacements is not None

    def usable(self, score_thr: float) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the real boxes of at least this score, and those as (cx, cy, w, h)."""
        indices = ((self.scores >= score_thr) & np.isfinite(self.corners).all(1)).nonzero()[0]
        boxes = xyxy_to_cxcywh(self.corners[indices])
        has_area = (boxes[:, 2:] > 0).all(1)
        return indices[has_area], boxes[has_area]

    def displaced(
        self, ids: Iterable[int], last_boxes: np.ndarray, indices: np.ndarray, boxes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tracks' last boxes and the detections' boxes, brought to the same moment.

        TransCenter v2 moves the tracks forwards, and v1 moves the detections back.
        """
        if self.track_displacements:
            shifts = [self.track_displacements.get(id, np.zeros(2)) for id in ids]
            return moved(last_boxes, np.nan_to_num(np.reshape(shifts, (-1, 2)))), boxes
        if self.displacements is not None:
            return last_boxes, moved(boxes, np.nan_to_num(self.displacements[indices]))
        return last_boxes, boxes


class Tracked(NamedTuple):
    """A row for each of a frame's detections that belongs to a track, in the frame's order."""

    indices: np.ndarray  # of the detections
    ids: np.ndarray  # from 1
    labels: np.ndarray  # the tracks', which may differ from the detections'


class TrackedBoxes(NamedTuple):
    """The same rows, with the detections' own boxes and scores."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom
    ids: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


class Association(Protocol):
    """Tracks through one clip."""

    def update(self, frame: Frame) -> Tracked: ...
