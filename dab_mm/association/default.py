"""Our association: by motion, appearance and learned displacements, whichever there are.

A track is "tentative" until it has been seen in a few frames in a row. It is "active" if it was
matched in the last frame, and "lost" if it was not. N counts the tracks and M the detections.
"""

from math import ceil

import numpy as np

from dab_mm.association import motion
from dab_mm.association.appearance import Appearance
from dab_mm.association.boxes import Matching, greedy_match, iou, lenient_iou, xyxy_to_cxcywh
from dab_mm.association.camera import CameraMotion, shared_shift
from dab_mm.association.detections import SAME_OBJECT_IOU, Detections
from dab_mm.association.displacements import DisplacementBlend
from dab_mm.association.frames import Frame, Tracked
from dab_mm.association.settings import TrackerSettings
from dab_mm.association.tracks import TENTATIVE, Tracks

LOST_TRACK_WEIGHT = 0.7  # below 1, so that an active track wins where both fit a detection alike
LOW_SCORE_MATCH_THR = 0.4
OTHER_CLASS_MATCH_THR = 0.6
OTHER_CLASS_SECONDS = 0.5  # a track that has been lost for longer returns only in its own class
LOW_FRAME_RATE = 5.0  # below this, a track is confirmed in proportionally fewer frames
SATURATION_POWER = 20  # best scores of 0.999 leave 98% of `mean_score_thr`, and 0.9 leave 12%


class DefaultAssociation:
    _tracks: Tracks

    def __init__(self, settings: TrackerSettings) -> None:
        self._settings = settings
        self._camera, self._appearance = CameraMotion(), Appearance()
        self._blend = DisplacementBlend()
        self._best_score, self._scored_frames = 0.0, 0  # the mean of each frame's best
        self._last_id = 0
        self._is_first_frame = True

    def update(self, frame: Frame) -> Tracked:
        detections = Detections.of(frame, self._settings)
        if self._is_first_frame or not len(self._tracks):
            self._tracks = Tracks.starting_at(detections, np.zeros(0, int))
        self._predict(frame, detections)
        rows, columns, starts = self._associate(frame, detections)
        self._correct(frame, detections, rows, columns)
        if len(starts):
            rows = np.append(rows, len(self._tracks) + np.arange(len(starts)))
            columns = np.append(columns, starts)
            self._tracks += Tracks.starting_at(detections, starts)
        rate_as_seen = frame.frame_rate / frame.elapsed_frames  # a live stream drops frames
        is_reported = self._confirm(rate_as_seen, self._mean_score_thr(detections))
        self._is_first_frame = False

        order = columns.argsort()
        order = order[is_reported[rows[order]]]
        rows, indices = rows[order], detections.indices[columns[order]]
        return Tracked(indices, self._tracks.ids[rows], self._tracks.labels[rows])

    def _predict(self, frame: Frame, detections: Detections) -> None:
        """Drop the tracks that have been lost for too long, and move the rest to this frame."""
        tracks, settings = self._tracks, self._settings
        patience = settings.sleep_frames + 1 - frame.elapsed_frames
        is_kept = tracks.frames_lost <= np.where(
            tracks.ids == TENTATIVE, min(patience, 0), patience
        )
        if not is_kept.all():
            tracks = self._tracks = tracks[is_kept]
        tracks.states = motion.predict(tracks.states, frame.elapsed_frames / frame.frame_rate)
        if settings.with_motion and frame.image is not None and frame.image.size:
            corners = frame.corners[detections.indices[detections.is_confident]]
            tracks.states[:, motion.VALUE, :2] += self._camera.shift(frame.image, corners)

    def _associate(
        self, frame: Frame, detections: Detections
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Match by every cue that there is, and note how well each foretold the result."""
        tracks, settings = self._tracks, self._settings
        has_displacements = settings.with_displacement and frame.has_displacements
        has_embeddings = detections.embeddings.size > 0
        overlaps = by_motion = self._overlaps_by_motion(detections)
        weights = np.where(tracks.frames_lost, LOST_TRACK_WEIGHT, 1)[:, None]
        if has_displacements:
            by_displacement = self._overlaps_by_displacement(frame, detections, by_motion)
            overlaps = self._blend.of(by_motion, by_displacement)
        if has_embeddings:
            distances = self._appearance.distances(tracks.embeddings, detections.embeddings)
            weights = weights * self._appearance.weights(distances)

        matching, starts = self._match(frame, detections, overlaps, weights)
        rows, columns = matching.pairs()
        is_sure = detections.is_confident[columns] & (tracks.frames_lost[rows] == 0)
        sure_pairs = sure_rows, sure_columns = rows[is_sure], columns[is_sure]
        if has_displacements:
            self._blend.observe(by_motion[sure_pairs], by_displacement[sure_pairs])
        if has_embeddings:
            self._appearance.observe(distances[sure_rows[:, None], sure_columns])
        return rows, columns, starts

    def _overlaps_by_motion(self, detections: Detections) -> np.ndarray:
        tracks = self._tracks
        if not self._settings.with_motion:
            return self._overlaps(tracks.last_boxes, detections.boxes)
        uncertainties = np.sqrt(tracks.states[:, motion.VALUE_VARIANCE, :2])
        return self._overlaps(tracks.states[:, motion.VALUE], detections.boxes, uncertainties)

    def _overlaps_by_displacement(
        self, frame: Frame, detections: Detections, otherwise: np.ndarray
    ) -> np.ndarray:
        tracks = self._tracks
        is_displaced = tracks.frames_lost == 0
        if frame.displacements is None:  # v2 follows only the tracks that were reported
            is_displaced &= tracks.ids != TENTATIVE
        ids = tracks.ids.tolist()
        displaced = frame.displaced(ids, tracks.last_boxes, detections.indices, detections.boxes)
        return np.where(is_displaced[:, None], self._overlaps(*displaced), otherwise)

    def _overlaps(
        self, boxes: np.ndarray, others: np.ndarray, uncertainties: np.ndarray | float = 0.0
    ) -> np.ndarray:
        if self._settings.plain_iou:
            return iou(boxes, others)
        return lenient_iou(boxes, others, uncertainties)

    def _match(
        self, frame: Frame, detections: Detections, overlaps: np.ndarray, weights: np.ndarray
    ) -> tuple[Matching, np.ndarray]:
        """The tracks' detections, and the indices of those that start tracks."""
        tracks, settings = self._tracks, self._settings
        is_active, is_confirmed = tracks.frames_lost == 0, tracks.ids != TENTATIVE
        is_confident = detections.is_confident
        same_class = tracks.labels[:, None] == detections.labels
        own_weights = weights * same_class
        margins = overlaps - np.where(is_active, settings.match_thr, settings.wake_thr)[:, None]
        gains = margins * own_weights

        matching = Matching(len(tracks), len(detections.boxes))
        is_followed = is_confirmed & is_active
        matching.match(gains, is_followed if settings.public else is_confirmed, is_confident)
        matching.match((overlaps - LOW_SCORE_MATCH_THR) * own_weights, is_followed, ~is_confident)
        is_left = is_confident & detections.are_new(matching)
        if not is_left.any():  # as in most frames
            return matching, is_left.nonzero()[0]

        matching.match(gains, ~is_confirmed, is_left)
        is_left &= detections.are_new(matching)
        if not same_class.all():
            is_recent = tracks.frames_lost <= OTHER_CLASS_SECONDS * frame.frame_rate
            sides_only = np.array([0, 0, 1, 1])
            shape_ious = iou(tracks.last_boxes * sides_only, detections.boxes * sides_only)
            is_same_box = (shape_ious > SAME_OBJECT_IOU) & (overlaps > OTHER_CLASS_MATCH_THR)
            matching.match(margins * weights * (is_same_box & ~same_class), is_recent, is_left)
            is_left &= detections.are_new(matching)
        if frame.public_corners is not None:
            is_left = greedy_match(detections.boxes, is_left, xyxy_to_cxcywh(frame.public_corners))
            matching.match(gains, is_confirmed, is_left)
            is_left &= matching.is_detection_free
        may_start = is_left & (detections.scores >= settings.birth_thr)
        return matching, detections.best_of_each(may_start)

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
        tracks.frames_lost += frame.elapsed_frames
        tracks.frames_lost[rows] = 0
        is_confident = detections.is_confident[columns]
        tracks.describe(rows[is_confident], detections, columns[is_confident])
        tracks.vote(rows, detections.best_labels[columns], patience=frame.frame_rate)

    def _mean_score_thr(self, detections: Detections) -> float:
        """A softmax gives real objects 0.99 and a shop's poster 0.7, which is a good score from
        another detector. So the threshold falls away unless the frames' best scores are nearly 1.
        """
        if (best_score := detections.scores.max(initial=0)) >= self._settings.score_thr:
            self._scored_frames += 1
            self._best_score += (min(best_score, 1) - self._best_score) / self._scored_frames
        return self._settings.mean_score_thr * self._best_score**SATURATION_POWER

    def _confirm(self, frame_rate: float, mean_score_thr: float) -> np.ndarray:
        """Give ids to the tracks that have lasted, and say which tracks are reported, [N]."""
        tracks = self._tracks
        needed = ceil(self._settings.confirm_frames * min(frame_rate / LOW_FRAME_RATE, 1))
        scores_well = tracks.score_sums >= mean_score_thr * tracks.frames_seen
        for row in ((tracks.ids == TENTATIVE) & scores_well).nonzero()[0]:
            # An object in a clip's first frame has had no time to last.
            if self._is_first_frame or tracks.frames_seen[row] >= needed:
                self._last_id += 1
                tracks.ids[row] = self._last_id
        return scores_well & (tracks.ids != TENTATIVE)
