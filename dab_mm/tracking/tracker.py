"""Giving each frame's detections the ids of the objects that they show.

A track is "active" if it was matched in the last frame, and "lost" if it was not. Here N counts
the tracks and M the detections.
"""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dab_mm.association.settings import TrackerSettings
from dab_mm.errors import InputError
from dab_mm.ops.transfer import download_instances
from dab_mm.registry import MODELS
from dab_mm.tracking import motion
from dab_mm.tracking.association import (
    greedy_match,
    height_weighted_iou,
    hungarian_match,
    iou,
    xyxy_to_cxcywh,
)
from dab_mm.tracking.clips import FrameCounter

UNMATCHED = -1
DEFAULT_FRAME_RATE = 30.0
LOST_TRACK_WEIGHT = 0.7  # below 1, so that an active track wins where both fit a detection alike
LOW_SCORE_MATCH_THR = 0.4
EMBEDDING_MOMENTUM = 0.9
APPEARANCE_SHARPNESS = 10.0  # how fast a pair's weight falls with its cosine distance
MIN_TRACKS_FOR_CAMERA_MOTION = 3


class DetectionTable(NamedTuple):
    """A row for each usable detection of a frame."""

    indices: np.ndarray  # [M]: in the sample's `pred_instances`
    boxes: np.ndarray  # [M, 4]: (cx, cy, w, h)
    scores: np.ndarray  # [M]
    labels: np.ndarray  # [M]
    embeddings: np.ndarray  # [M, D]: unit vectors; D is 0 without appearance
    previous_boxes: np.ndarray | None  # [M, 4]: moved by their displacements


class TrackTable(NamedTuple):
    """A row for each active or lost track."""

    ids: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    last_boxes: np.ndarray  # [N, 4]: of the last detection that was matched
    states: np.ndarray  # [N, 5, 4]: of the Kalman filters
    embeddings: np.ndarray  # [N, D]
    frames_lost: np.ndarray  # [N]: 0 for an active track


@MODELS.register_module()
class TransCenterTracker:
    """An online tracker with `mmdet.ByteTracker`'s `track`, for TransCenter or any detector.

    It uses the detections' `displacements` and `embeddings` where they have them.
    `settings` are the fields of `TrackerSettings`.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = TrackerSettings(**settings)
        self.reset()

    @classmethod
    def for_detector(cls, score_thr: float | None) -> "TransCenterTracker":
        """For a detector whose boxes can be trusted from this score on, if that is known."""
        return cls(**asdict(TrackerSettings.for_detector(score_thr)))

    def override(self, **settings: Any) -> None:
        """Apply a user's settings, as `TrackerSettings.overridden` does, and forget all tracks."""
        self.settings = self.settings.overridden(**settings)
        self.reset()

    def reset(self) -> None:
        """Forget all tracks. A new `video_id`, or a `frame_id` that doesn't rise, does so too."""
        self._frame_counter = FrameCounter()

    def track(self, data_sample: DetDataSample, **unused: object) -> InstanceData:
        """The sample's detections that belong to a track, with their `instances_id`, from 1.

        Its `pred_instances` have corners `bboxes` [M, 4], `scores` [M] and `labels` [M], and may
        have `embeddings` [M, D] and `displacements` [M, 2]. The result is on the host.
        The optional metainfo `image` is the frame in BGR, in the boxes' pixels.
        """
        pred = download_instances(data_sample.pred_instances)
        detections = self._usable_detections(pred)
        elapsed_frames = self._frame_counter.advance(data_sample)
        if elapsed_frames == 0:  # a new clip, which starts with no tracks
            self._last_id = 0
            self._tracks = self._new_tracks(detections, np.zeros(len(detections.boxes), bool))
        else:
            self._predict(elapsed_frames, data_sample.get("frame_rate") or DEFAULT_FRAME_RATE)

        track_indices, may_start = self._associate(detections, data_sample)
        is_matched = track_indices != UNMATCHED
        self._update(track_indices[is_matched], detections, is_matched, elapsed_frames)

        is_new = ~is_matched & may_start & (detections.scores >= self.settings.birth_thr)
        if is_new.any():
            track_indices[is_new] = len(self._tracks.ids) + np.arange(is_new.sum())
            columns = zip(self._tracks, self._new_tracks(detections, is_new), strict=True)
            self._tracks = TrackTable(*map(np.concatenate, columns))

        is_tracked = is_matched | is_new
        ids = self._tracks.ids[track_indices[is_tracked]]
        indices = torch.from_numpy(detections.indices[is_tracked])
        return InstanceData(
            bboxes=pred.bboxes[indices],
            scores=pred.scores[indices],
            labels=pred.labels[indices],
            instances_id=torch.from_numpy(ids),
        )

    def _usable_detections(self, pred: InstanceData) -> DetectionTable:
        boxes, scores = xyxy_to_cxcywh(_to_numpy(pred.bboxes)), _to_numpy(pred.scores)
        is_valid = np.isfinite(boxes).all(1) & (boxes[:, 2:] > 0).all(1)
        indices = np.flatnonzero(is_valid & (scores >= self._lowest_score()))
        boxes, scores, labels = boxes[indices], scores[indices], pred.labels.numpy()[indices]

        embeddings = np.zeros((len(indices), 0))
        if self.settings.with_appearance and hasattr(pred, "embeddings"):
            embeddings = _l2_normalised(_to_numpy(pred.embeddings)[indices])
        previous_boxes = None
        if self.settings.with_displacement and hasattr(pred, "displacements"):
            previous_boxes = boxes.copy()
            previous_boxes[:, :2] += _to_numpy(pred.displacements)[indices]
        return DetectionTable(indices, boxes, scores, labels, embeddings, previous_boxes)

    def _lowest_score(self) -> float:
        low_score_thr = self.settings.low_score_thr if self.settings.with_low_scores else np.inf
        return min(self.settings.score_thr, low_score_thr)

    def _overlap(self, boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
        return (iou if self.settings.plain_iou else height_weighted_iou)(boxes, others)

    def _predict(self, elapsed_frames: int, frame_rate: float) -> None:
        """Drop the tracks that have been lost for too long, and move the rest to this frame."""
        tracks = self._tracks
        is_kept = tracks.frames_lost + elapsed_frames - 1 <= self.settings.sleep_frames
        if not is_kept.all():
            tracks = TrackTable(*(column[is_kept] for column in tracks))
        states = motion.predict(tracks.states, elapsed_frames / frame_rate)
        self._tracks = tracks._replace(states=states)

    def _associate(
        self, detections: DetectionTable, sample: DetDataSample
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each detection, the index of its track or `UNMATCHED`, and if it may start one."""
        overlaps, weights = self._overlaps(detections), self._pair_weights(detections)
        is_active = (self._tracks.frames_lost == 0)[:, None]
        is_free = np.ones_like(is_active)
        track_indices = np.full(len(detections.boxes), UNMATCHED)

        def match(gains: np.ndarray, is_candidate: np.ndarray) -> None:
            """One pass, on the tracks and the candidate detections that are still unmatched."""
            is_candidate = is_candidate & (track_indices == UNMATCHED)
            if is_candidate.any():
                rows, columns = hungarian_match(gains * weights * (is_free & is_candidate))
                track_indices[columns] = rows
                is_free[rows] = False

        is_confident = detections.scores >= self.settings.score_thr
        gains = overlaps - np.where(is_active, self.settings.match_thr, self.settings.wake_thr)
        # Where motion has kept a lost track's box up to date, it competes with the active tracks.
        lost_tracks_compete = self.settings.with_motion and not self.settings.public
        match(gains if lost_tracks_compete else gains * is_active, is_confident)
        match((overlaps - LOW_SCORE_MATCH_THR) * is_active, ~is_confident)

        may_start = is_confident
        if self.settings.public:
            is_left_over = is_confident & (track_indices == UNMATCHED)
            may_start = greedy_match(detections.boxes, is_left_over, _public_boxes(sample))
        if not lost_tracks_compete:
            match(gains * ~is_active, may_start)
        return track_indices, may_start

    def _overlaps(self, detections: DetectionTable) -> np.ndarray:
        """How well each track's box fits each detection's, [N, M]."""
        tracks = self._tracks
        expected_boxes = (
            tracks.states[:, motion.VALUE] if self.settings.with_motion else tracks.last_boxes
        )
        overlaps = self._overlap(expected_boxes, detections.boxes)
        if detections.previous_boxes is not None:
            is_active = tracks.frames_lost == 0
            by_displacement = self._overlap(tracks.last_boxes[is_active], detections.previous_boxes)
            if self.settings.with_motion:
                overlaps[is_active] = (by_displacement + overlaps[is_active]) / 2
            else:
                overlaps[is_active] = by_displacement
        return overlaps

    def _pair_weights(self, detections: DetectionTable) -> np.ndarray:
        """The factor [N, M] on each pair's gain. It is 0 for a pair of different classes."""
        tracks = self._tracks
        same_class = tracks.labels[:, None] == detections.labels
        weights = same_class * np.where(tracks.frames_lost, LOST_TRACK_WEIGHT, 1.0)[:, None]
        if detections.embeddings.size:
            similarities = tracks.embeddings @ detections.embeddings.T
            weights *= np.exp(APPEARANCE_SHARPNESS * (similarities - 1))
        return weights

    def _update(
        self,
        matched: np.ndarray,
        detections: DetectionTable,
        is_matched: np.ndarray,
        elapsed_frames: int,
    ) -> None:
        """Give the tracks at the indices `matched` their detections. The others are lost."""
        tracks, boxes = self._tracks, detections.boxes[is_matched]
        was_active = tracks.frames_lost[matched] == 0
        residuals = (boxes - tracks.states[matched, motion.VALUE])[was_active]
        updated_states = motion.update(tracks.states[matched], boxes)
        if len(residuals) >= MIN_TRACKS_FOR_CAMERA_MOTION:
            # The shift that the matched tracks share is the camera's, and moves the lost ones too.
            tracks.states[:, motion.VALUE, :2] += _median(residuals[:, :2])
        tracks.states[matched] = updated_states
        tracks.last_boxes[matched] = boxes
        tracks.frames_lost[:] += elapsed_frames
        tracks.frames_lost[matched] = 0
        if detections.embeddings.size:
            old_part = EMBEDDING_MOMENTUM * tracks.embeddings[matched]
            new_part = (1 - EMBEDDING_MOMENTUM) * detections.embeddings[is_matched]
            tracks.embeddings[matched] = _l2_normalised(old_part + new_part)

    def _new_tracks(self, detections: DetectionTable, is_new: np.ndarray) -> TrackTable:
        boxes = detections.boxes[is_new]
        ids = self._last_id + 1 + np.arange(len(boxes))
        self._last_id += len(boxes)
        return TrackTable(
            ids=ids,
            labels=detections.labels[is_new],
            last_boxes=boxes,
            states=motion.initiate(boxes),
            embeddings=detections.embeddings[is_new],
            frames_lost=np.zeros_like(ids),
        )


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().double().numpy()


def _l2_normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def _median(rows: np.ndarray) -> np.ndarray:
    """`np.median` takes ten times as long on a few rows."""
    ordered = np.sort(rows, 0)
    return (ordered[len(rows) // 2] + ordered[(len(rows) - 1) // 2]) / 2


def _public_boxes(sample: DetDataSample) -> np.ndarray:
    if (corners := sample.get("public_bboxes")) is None:
        raise InputError("the tracker is in public mode, but the frame has no public detections")
    return xyxy_to_cxcywh(np.asarray(corners, np.float64).reshape(-1, 4))
