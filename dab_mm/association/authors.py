"""The associations of TransCenter's authors, which have no motion model.

Their code puts a lost track back where it started. Here it stays at its last detection.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from dab_mm.association.boxes import (
    Matching,
    generalised_iou,
    greedy_match,
    iou,
    xyxy_to_cxcywh,
)
from dab_mm.association.frames import DEFAULT_FRAME_RATE, Frame, Tracked
from dab_mm.association.settings import TrackerSettings

V1_LOW_SCORE_MATCH_THR = 0.4
V2_LOW_SCORE_MATCH_THR = 0.6
V2_KEPT_EMBEDDINGS = 10
V2_MAX_EMBEDDING_DISTANCE = 2.0


@dataclass
class Track:
    id: int
    label: int
    box: np.ndarray  # of its last detection
    frames_lost: int = 0
    embeddings: deque = field(default_factory=lambda: deque(maxlen=V2_KEPT_EMBEDDINGS))


class AuthorsAssociation:
    """Both versions match active tracks first and then lost ones, and start tracks at once."""

    def __init__(self, settings: TrackerSettings) -> None:
        self._settings, self._is_v2 = settings, settings.association != "default"
        self._tracks: list[Track] = []
        self._last_id = 0

    def update(self, frame: Frame) -> Tracked:
        settings = self._settings
        self._forget(frame)
        indices, boxes = frame.usable(settings.lowest_score)
        scores, labels = frame.scores[indices], frame.labels[indices]
        is_confident = scores >= settings.score_thr
        last_boxes = np.reshape([track.box for track in self._tracks], (-1, 4))
        is_active = np.array([track.frames_lost == 0 for track in self._tracks], bool)
        same_class = np.array([track.label for track in self._tracks])[:, None] == labels
        matching = Matching(len(self._tracks), len(boxes))

        overlap = generalised_iou if self._is_v2 else iou
        overlaps = overlap(*self._displaced(last_boxes, boxes, indices, frame))
        weights = scores if settings.association == "v2_mot17" else 1
        low_thr = V2_LOW_SCORE_MATCH_THR if self._is_v2 else V1_LOW_SCORE_MATCH_THR
        gains = overlaps * weights - settings.match_thr
        matching.match(gains * same_class, is_active, is_confident)
        matching.match((overlaps - low_thr) * same_class, is_active, ~is_confident)

        may_start = is_confident & (scores >= settings.birth_thr)
        may_wake = (may_start if self._is_v2 else is_confident) & matching.is_detection_free
        if frame.public_corners is not None:
            may_wake = self._at_public_boxes(boxes, may_wake, frame.public_corners, frame.size)
        gains = (overlap(last_boxes, boxes) - settings.wake_thr) * same_class
        # In v2, a track that has just been lost can wake in the same frame.
        rows, columns = matching.best_pairs(gains, ~is_active | self._is_v2, may_wake)
        embeddings = frame.embeddings if settings.with_appearance else None
        if embeddings is not None:
            is_alike = self._are_alike(rows, embeddings[indices[columns]])
            rows, columns = rows[is_alike], columns[is_alike]
        matching.add(rows, columns)

        for column in (may_start & may_wake & matching.is_detection_free).nonzero()[0]:
            self._last_id += 1
            matching.tracks[column], matching.is_detection_free[column] = len(self._tracks), False
            self._tracks.append(Track(self._last_id, labels[column], boxes[column]))

        for track in self._tracks:
            track.frames_lost += frame.elapsed_frames
        rows, columns = matching.pairs()
        for row, column in zip(rows, columns, strict=True):
            track = self._tracks[row]
            track.box, track.frames_lost = boxes[column], 0
            if embeddings is not None:
                track.embeddings.append(embeddings[indices[column]].copy())
        ids = np.array([self._tracks[row].id for row in rows], np.int64)
        return Tracked(indices[columns], ids, labels[columns])

    def _forget(self, frame: Frame) -> None:
        limit: float = self._settings.sleep_frames
        if self._is_v2:
            limit = limit * frame.frame_rate / DEFAULT_FRAME_RATE
        skipped = frame.elapsed_frames - 1
        self._tracks = [track for track in self._tracks if track.frames_lost + skipped <= limit]

    def _displaced(
        self, last_boxes: np.ndarray, boxes: np.ndarray, indices: np.ndarray, frame: Frame
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self._settings.with_displacement:
            return last_boxes, boxes
        return frame.displaced([track.id for track in self._tracks], last_boxes, indices, boxes)

    def _at_public_boxes(
        self,
        boxes: np.ndarray,
        is_candidate: np.ndarray,
        corners: np.ndarray,
        size: tuple[int, int] | None,
    ) -> np.ndarray:
        if self._settings.association == "v2_mot20" and size is not None:
            corners = corners.clip(0, np.tile(size[::-1], 2) - 1)
        growth = np.array([0, 0, 1, 1]) * self._is_v2  # v2 counts both end pixels of a side
        return greedy_match(boxes + growth, is_candidate, xyxy_to_cxcywh(corners) + growth)

    def _are_alike(self, rows: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        means = [np.mean(self._tracks[row].embeddings, 0) for row in rows]
        distances = np.linalg.norm(np.reshape(means, embeddings.shape) - embeddings, axis=1)
        return distances <= V2_MAX_EMBEDDING_DISTANCE
