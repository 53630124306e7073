"""Our association: by motion, appearance and learned displacements, whichever there are.

A track is "tentative" until it has been seen in a few frames in a row. It is "active" if it was
matched in the last frame, and "lost" if it was not. N counts the tracks and M the detections.
"""

from math import ceil

import numpy as np

from dab_mm.association import motion
from dab_mm.association.appearance import Appearance
from dab_mm.association.boxes import (
    Matching,
    greedy_match,
    height_weighted_iou,
    iou,
    xyxy_to_cxcywh,
)
from dab_mm.association.camera import CameraMotion, shared_shift
from dab_mm.association.detections import SAME_OBJECT_IOU, Detections
from dab_mm.association.frames import Frame, Tracked
from dab_mm.association.settings import TrackerSettings
from dab_mm.association.tracks import TENTATIVE, Tracks

LOST_TRACK_WEIGHT = 0.7  # below 1, so that an active track wins where both fit a detection alike
LOW_SCORE_MATCH_THR = 0.4
LOW_FRAME_RATE = 5.0  # below this, a track is confirmed in proportionally fewer frames
CLASS_CHANGE_SECONDS = 0.5  # a track that has been lost for longer returns only in its own class
ERROR_MOMENTUM = 0.98


class DefaultAssociation:
    def __init__(self, settings: TrackerSettings) -> None:
        self._settings = settings
        self._overlap = iou if settings.plain_iou else height_weighted_iou
        self._camera, self._appearance = CameraMotion(), Appearance()
        self._errors = np.full(2, 0.01)  # running, of the Kalman filters and of the displacements
        self._last_id = 0
        self._is_first_frame = True

    def update(self, frame: Frame) -> Tracked:
        detections = Detections.of(frame, self._settings)
        if self._is_first_frame:
            self._tracks = Tracks.starting_at(detections, np.zeros(0, int))
        self._predict(frame, detections)
        overlaps = self._overlaps(frame, detections)
        distances = self._appearance.distances(self._tracks.embeddings, detections.embeddings)
        matching, starts = self._match(frame, detections, overlaps, distances)

        rows, columns = matching.pairs()
        self._learn(detections, rows, columns, overlaps, distances)
        self._correct(frame, detections, rows, columns)
        if len(starts):
            matching.tracks[starts] = len(self._tracks) + np.arange(len(starts))
            matching.is_detection_free[starts] = False
            self._tracks += Tracks.starting_at(detections, starts)
            rows, columns = matching.pairs()
        self._confirm(frame.frame_rate)
        self._is_first_frame = False

        is_confirmed = self._tracks.ids[rows] != TENTATIVE
        rows, columns = rows[is_confirmed], columns[is_confirmed]
        return Tracked(
            detections.indices[columns], self._tracks.ids[rows], self._tracks.labels[rows]
        )

    def _predict(self, frame: Frame, detections: Detections) -> None:
        """Drop the tracks that have been lost for too long, and move the rest to this frame."""
        tracks = self._tracks
        is_kept = tracks.frames_lost + frame.elapsed_frames - 1 <= self._settings.sleep_frames
        is_kept &= (tracks.ids != TENTATIVE) | (tracks.frames_lost == 0)
        if not is_kept.all():
            tracks = self._tracks = tracks[is_kept]
        tracks.states = motion.predict(tracks.states, frame.elapsed_frames / frame.frame_rate)
        if self._settings.with_motion and frame.image is not None and frame.image.size:
            corners = frame.corners[detections.indices[detections.is_confident]]
            tracks.states[:, motion.VALUE, :2] += self._camera.shift(frame.image, corners)

    def _overlaps(self, frame: Frame, detections: Detections) -> np.ndarray:
        """How well each track fits each detection, [2, N, M]: by motion, and by displacement."""
        tracks, settings = self._tracks, self._settings
        expected = tracks.states[:, motion.VALUE] if settings.with_motion else tracks.last_boxes
        overlaps = self._overlap(expected, detections.boxes)[None].repeat(2, 0)
        if settings.with_displacement and frame.has_displacements:
            is_displaced = tracks.frames_lost == 0
            if frame.displacements is None:  # v2 follows only the tracks that were reported
                is_displaced &= tracks.ids != TENTATIVE
            ids, last_boxes = tracks.ids[is_displaced].tolist(), tracks.last_boxes[is_displaced]
            displaced = frame.displaced(ids, last_boxes, detections.indices, detections.boxes)
            overlaps[1, is_displaced] = self._overlap(*displaced)
        return overlaps

    def _match(
        self, frame: Frame, detections: Detections, overlaps: np.ndarray, distances: np.ndarray
    ) -> tuple[Matching, np.ndarray]:
        """The tracks' detections, and the indices of those that start tracks."""
        tracks, settings = self._tracks, self._settings
        is_active, is_confirmed = tracks.frames_lost == 0, tracks.ids != TENTATIVE
        is_confident = detections.is_confident
        same_class = tracks.labels[:, None] == detections.labels
        displacement_share = self._errors[0] / self._errors.sum()
        overlaps = overlaps[0] + displacement_share * (overlaps[1] - overlaps[0])
        weights = self._appearance.weights(distances)
        weights *= np.where(is_active, 1, LOST_TRACK_WEIGHT)[:, None]
        thresholds = np.where(is_active, settings.match_thr, settings.wake_thr)[:, None]
        gains = (overlaps - thresholds) * weights
        own_gains = gains * same_class
        low_score_gains = (overlaps - LOW_SCORE_MATCH_THR) * weights * same_class

        matching = Matching(len(tracks), len(detections.boxes))
        may_compete = is_active if settings.public else is_confirmed
        matching.match(own_gains, is_confirmed & may_compete, is_confident)
        matching.match(low_score_gains, is_confirmed & is_active, ~is_confident)
        matching.match(own_gains, ~is_confirmed, is_confident & detections.are_new(matching))

        is_left = is_confident & detections.are_new(matching)
        if is_left.any() and not same_class.all():
            is_recent = tracks.frames_lost <= CLASS_CHANGE_SECONDS * frame.frame_rate
            is_same_box = self._is_same_box(detections, overlaps)
            matching.match(gains * is_same_box, is_recent, is_left)
            is_left &= detections.are_new(matching)
        if frame.public_corners is not None:
            is_left = greedy_match(detections.boxes, is_left, xyxy_to_cxcywh(frame.public_corners))
            matching.match(own_gains, is_confirmed, is_left)
            is_left &= matching.is_detection_free
        return matching, detections.best_of_each(
            is_left & (detections.scores >= settings.birth_thr)
        )

    def _is_same_box(self, detections: Detections, overlaps: np.ndarray) -> np.ndarray:
        """Whether a box of another class has a track's shape and about its place, [N, M]."""
        sides_only = np.array([0, 0, 1, 1])
        shapes = iou(self._tracks.last_boxes * sides_only, detections.boxes * sides_only)
        return (shapes > SAME_OBJECT_IOU) & (overlaps > 0.6)

    def _learn(
        self,
        detections: Detections,
        rows: np.ndarray,
        columns: np.ndarray,
        overlaps: np.ndarray,
        distances: np.ndarray,
    ) -> None:
        """Note how well each kind of evidence foretold the matches."""
        is_sure = detections.is_confident[columns] & (self._tracks.frames_lost[rows] == 0)
        rows, columns = rows[is_sure], columns[is_sure]
        if len(rows):
            errors = ((1 - overlaps[:, rows, columns]) ** 4).mean(1) + 1e-6
            self._errors += (1 - ERROR_MOMENTUM) * (errors - self._errors)
            self._appearance.observe(distances[rows[:, None], columns])

    def _correct(
        self, frame: Frame, detections: Detections, rows: np.ndarray, columns: np.ndarray
    ) -> None:
        """Give the tracks at `rows` the detections at `columns`. The others are lost."""
        tracks, boxes = self._tracks, detections.boxes[columns]
        states = tracks.states[rows]
        residuals = (boxes - states[:, motion.VALUE])[tracks.frames_lost[rows] == 0]
        tracks.states[:, motion.VALUE, :2] += shared_shift(residuals[:, :2])
        tracks.states[rows] = motion.update(states, boxes)
        tracks.last_boxes[rows] = boxes
        tracks.frames_seen[rows] += 1
        tracks.frames_lost += frame.elapsed_frames
        tracks.frames_lost[rows] = 0
        tracks.blend_embeddings(rows, detections.embeddings[columns])
        tracks.vote(rows, detections.best_labels(columns), patience=frame.frame_rate)

    def _confirm(self, frame_rate: float) -> None:
        """Give ids to the tracks that have lasted. A clip's first frame has no past to ask for."""
        tracks = self._tracks
        needed = ceil(self._settings.confirm_frames * min(frame_rate / LOW_FRAME_RATE, 1))
        has_lasted = self._is_first_frame | (tracks.frames_seen >= needed)
        for row in ((tracks.ids == TENTATIVE) & has_lasted).nonzero()[0]:
            self._last_id += 1
            tracks.ids[row] = self._last_id
