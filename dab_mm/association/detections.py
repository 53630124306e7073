"""A frame's detections without their duplicates. M counts those that are left."""

from typing import NamedTuple

import numpy as np

from dab_mm.association.appearance import unit_vectors
from dab_mm.association.boxes import Matching, iou
from dab_mm.association.frames import Frame
from dab_mm.association.settings import TrackerSettings

SAME_OBJECT_IOU = 0.75  # for boxes of different classes; a rider and a bicycle overlap less


class Detections(NamedTuple):
    indices: np.ndarray  # [M]: in the frame
    boxes: np.ndarray  # [M, 4]: (cx, cy, w, h)
    scores: np.ndarray  # [M]
    labels: np.ndarray  # [M]
    embeddings: np.ndarray  # [M, D]: unit vectors; D is 0 without appearance
    is_confident: np.ndarray  # [M]
    may_be_same: np.ndarray  # [M, M]: whether two may show one object

    @classmethod
    def of(cls, frame: Frame, settings: TrackerSettings) -> "Detections":
        """Boxes of different classes are all kept, because each may continue its own track."""
        indices, boxes = frame.usable(settings.lowest_score)
        scores, labels = frame.scores[indices], frame.labels[indices]
        overlaps, same_class = iou(boxes, boxes), labels[:, None] == labels
        kept = _unbeaten(same_class & (overlaps > settings.duplicate_iou), scores)
        # Less overlap is enough to doubt that a box is a second object of the same class.
        limits = settings.duplicate_iou**2, max(settings.duplicate_iou, SAME_OBJECT_IOU)
        may_be_same = overlaps > np.where(same_class, *limits)
        np.fill_diagonal(may_be_same, True)

        indices, scores = indices[kept], scores[kept]
        embeddings = np.zeros((len(kept), 0))
        if settings.with_appearance and frame.embeddings is not None:
            embeddings = unit_vectors(frame.embeddings[indices])
        is_confident = scores >= settings.score_thr
        may_be_same = may_be_same[kept][:, kept]
        return cls(
            indices, boxes[kept], scores, labels[kept], embeddings, is_confident, may_be_same
        )

    def are_new(self, matching: Matching) -> np.ndarray:
        """Which show none of the objects that are matched so far, [M]."""
        return ~self.may_be_same[~matching.is_detection_free].any(0)

    def best_of_each(self, is_candidate: np.ndarray) -> np.ndarray:
        """The indices of the best candidate for each object."""
        candidates = is_candidate.nonzero()[0]
        if len(candidates) < 2:
            return candidates
        may_be_same = self.may_be_same[candidates][:, candidates]
        return candidates[_unbeaten(may_be_same, self.scores[candidates])]

    def best_labels(self, columns: np.ndarray) -> np.ndarray:
        """The class that scores highest on the object of each of these detections."""
        if not len(columns):
            return self.labels[:0]
        return self.labels[np.where(self.may_be_same[columns], self.scores, -1).argmax(1)]


def _unbeaten(are_rivals: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The indices of those that have no better rival. Of equal scores, the first is the better."""
    ranks = (-scores).argsort(kind="stable").argsort()
    return (~(are_rivals & (ranks[:, None] < ranks)).any(0)).nonzero()[0]
