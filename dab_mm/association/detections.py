"""A frame's detections without their duplicates. M counts those that are left."""

from typing import NamedTuple

import numpy as np

from dab_mm.association.appearance import unit_vectors
from dab_mm.association.boxes import Matching, areas, intersections
from dab_mm.association.frames import Frame
from dab_mm.association.settings import TrackerSettings

SAME_OBJECT_IOU = 0.75  # for boxes of different classes; a rider and a bicycle overlap less


class Detections(NamedTuple):
    indices: np.ndarray  # [M]: in the frame
    boxes: np.ndarray  # [M, 4]: (cx, cy, w, h)
    scores: np.ndarray  # [M]
    labels: np.ndarray  # [M]
    best_labels: np.ndarray  # [M]: of the best box on the same object
    embeddings: np.ndarray  # [M, D]: unit vectors; D is 0 without appearance
    is_confident: np.ndarray  # [M]
    explains: np.ndarray  # [M, M]: whether the column may only show the row's object again

    @classmethod
    def of(cls, frame: Frame, settings: TrackerSettings) -> "Detections":
        """Boxes of different classes are all kept, because each may continue its own track."""
        indices, boxes = frame.usable(settings.lowest_score)
        scores, labels, limit = frame.scores[indices], frame.labels[indices], settings.duplicate_iou
        shared, sizes = intersections(boxes, boxes), areas(boxes)
        overlaps, same_class = shared / (sizes[:, None] + sizes - shared), labels[:, None] == labels
        kept = _unbeaten(same_class & (overlaps > limit), scores)

        # It takes less to doubt a new object of the same class: some overlap, or lying inside.
        is_doubtful = (overlaps > limit**2) | (shared > limit**0.5 * sizes)
        is_same_box = overlaps > max(limit, SAME_OBJECT_IOU)
        np.fill_diagonal(is_same_box, True)
        explains = (is_same_box | (is_doubtful & same_class))[kept[:, None], kept]
        best = np.where(is_same_box[kept], scores, -np.inf).argmax(1) if len(kept) else kept

        embeddings = np.zeros((len(kept), 0))
        if settings.with_appearance and frame.embeddings is not None:
            embeddings = unit_vectors(frame.embeddings[indices[kept]])
        return cls(
            indices=indices[kept],
            boxes=boxes[kept],
            scores=scores[kept],
            labels=labels[kept],
            best_labels=labels[best],
            embeddings=embeddings,
            is_confident=scores[kept] >= settings.score_thr,
            explains=explains,
        )

    def are_new(self, matching: Matching) -> np.ndarray:
        """Which show none of the objects that are matched so far, [M]."""
        return ~(~matching.is_detection_free @ self.explains)

    def best_of_each(self, is_candidate: np.ndarray) -> np.ndarray:
        """The indices of the best candidate for each object."""
        candidates = is_candidate.nonzero()[0]
        explains = self.explains[candidates[:, None], candidates]
        return candidates[_unbeaten(explains, self.scores[candidates])]


def _unbeaten(explains: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The indices of those that no better one explains. Of equal scores, the first is better."""
    ranks = (-scores).argsort(kind="stable").argsort()
    return (~(explains & (ranks[:, None] < ranks)).any(0)).nonzero()[0]
