"""Giving each frame's detections the ids of the objects that they show."""

from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dab_mm.errors import InputError
from dab_mm.registry import MODELS
from dab_mm.tracking import motion
from dab_mm.tracking.association import best_pairs, centred, claimed, iou, resemblance
from dab_mm.tracking.clips import ClipClock

UNMATCHED = -1
USUAL_FRAME_RATE = 30.0
SLEEPER_PRIORITY = 0.7  # where a sleeping and an active track fit a detection alike
LOW_SCORE_OVERLAP = 0.4
APPEARANCE_MEMORY = 0.9
APPEARANCE_STRICTNESS = 10.0
FEWEST_WITNESSES = 3  # of the camera's motion


class Detections(NamedTuple):
    indices: np.ndarray  # in the sample's `pred_instances`
    boxes: np.ndarray  # (cx, cy, w, h)
    scores: np.ndarray
    labels: np.ndarray
    looks: np.ndarray  # unit vectors, of no channels where there is no appearance
    earlier_boxes: np.ndarray | None  # where each was in the previous frame


class Tracks(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    last_boxes: np.ndarray
    states: np.ndarray  # of the motion filters
    looks: np.ndarray
    frames_asleep: np.ndarray


@MODELS.register_module()
class TransCenterTracker:
    """An online tracker with `mmdet.ByteTracker`'s `track`, for TransCenter or any detector.

    It uses the detections' `displacements` and `embeddings` where they have them.

    Args:
        score_thr: A detection of this score can continue or wake a track.
        birth_thr: A detection of this score can start one.
        low_score_thr: With `with_low_scores`, one of this score can continue an active track.
        match_thr: The overlap that continues a track.
        wake_thr: The overlap that wakes a track.
        sleep_frames: For so many frames a lost track can wake with its id.
        with_low_scores: Give active tracks that are left over a second pass, on low scores.
        with_motion: Expect tracks to keep moving, also while asleep, and to follow the camera.
        with_appearance: Prefer the track that looks like the detection.
        with_displacement: Compare a track's last box with where a detection says that it was.
        plain_iou: Measure overlap as IoU, rather than as `association.resemblance`.
        public: Start and wake tracks only at the sample's `public_bboxes`.
    """

    def __init__(
        self,
        score_thr: float = 0.5,
        birth_thr: float = 0.6,
        low_score_thr: float = 0.1,
        match_thr: float = 0.2,
        wake_thr: float = 0.2,
        sleep_frames: int = 60,
        with_low_scores: bool = True,
        with_motion: bool = True,
        with_appearance: bool = True,
        with_displacement: bool = True,
        plain_iou: bool = False,
        public: bool = False,
    ) -> None:
        self.score_thr, self.birth_thr = score_thr, birth_thr
        self.low_score_thr = low_score_thr if with_low_scores else np.inf
        self.match_thr, self.wake_thr, self.sleep_frames = match_thr, wake_thr, sleep_frames
        self.with_motion, self.with_appearance = with_motion, with_appearance
        self.with_displacement, self.public = with_displacement, public
        self.overlap = iou if plain_iou else resemblance
        self.reset()

    def require_score(self, score: float | None) -> None:
        """Use no detection below this score, and any other to start a track. None is no change."""
        if score is not None:
            self.score_thr = self.birth_thr = self.low_score_thr = score

    def reset(self) -> None:
        """Forget all tracks. A new `video_id`, or a `frame_id` that doesn't rise, does so too."""
        self._clock = ClipClock()

    def track(self, data_sample: DetDataSample, **unused: object) -> InstanceData:
        """The sample's detections that belong to a track, with their `instances_id`, from 1."""
        found = self._read(data_sample.pred_instances)
        if elapsed := self._clock.advance(data_sample):
            self._wait(elapsed, data_sample.get("frame_rate") or USUAL_FRAME_RATE)
        else:
            self._last_id = 0
            self._tracks = self._new_tracks(found, np.zeros(len(found.boxes), bool))

        owners, admitted = self._associate(found, data_sample)
        is_matched = owners != UNMATCHED
        is_new = ~is_matched & admitted & (found.scores >= self.birth_thr)
        self._continue(owners[is_matched], found, is_matched, elapsed)
        if is_new.any():
            owners[is_new] = len(self._tracks.ids) + np.arange(is_new.sum())
            columns = zip(self._tracks, self._new_tracks(found, is_new), strict=True)
            self._tracks = Tracks(*map(np.concatenate, columns))

        reported = is_matched | is_new
        pred = data_sample.pred_instances
        indices, ids = (
            torch.from_numpy(column).to(pred.bboxes.device)
            for column in (found.indices[reported], self._tracks.ids[owners[reported]])
        )
        return InstanceData(
            bboxes=pred.bboxes[indices],
            scores=pred.scores[indices],
            labels=pred.labels[indices],
            instances_id=ids,
        )

    def _read(self, pred: InstanceData) -> Detections:
        boxes, scores = centred(_array(pred.bboxes)), _array(pred.scores)
        usable = (scores >= min(self.score_thr, self.low_score_thr)) & (boxes[:, 2:] > 0).all(1)
        indices = np.flatnonzero(usable & np.isfinite(boxes).all(1))
        boxes, looks, earlier_boxes = boxes[indices], np.zeros((len(indices), 0)), None
        if self.with_appearance and hasattr(pred, "embeddings"):
            looks = _unit(_array(pred.embeddings)[indices])
        if self.with_displacement and hasattr(pred, "displacements"):
            earlier_boxes = boxes.copy()
            earlier_boxes[:, :2] += _array(pred.displacements)[indices]
        labels = pred.labels.cpu().numpy()[indices]
        return Detections(indices, boxes, scores[indices], labels, looks, earlier_boxes)

    def _wait(self, frames: int, frame_rate: float) -> None:
        tracks = self._tracks
        alive = tracks.frames_asleep + frames - 1 <= self.sleep_frames
        if not alive.all():
            tracks = Tracks(*(column[alive] for column in tracks))
        self._tracks = tracks._replace(states=motion.predict(tracks.states, frames / frame_rate))

    def _associate(self, found: Detections, sample: DetDataSample) -> tuple[np.ndarray, np.ndarray]:
        """For each detection, the index of its track, and whether it may start one."""
        overlaps, priorities = self._overlaps(found), self._priorities(found)
        is_active = (self._tracks.frames_asleep == 0)[:, None]
        owners, is_free = np.full(len(found.boxes), UNMATCHED), np.ones_like(is_active)

        def match(gains: np.ndarray, candidates: np.ndarray) -> None:
            if (waiting := candidates & (owners == UNMATCHED)).any():
                tracks, detections = best_pairs(gains * priorities * (is_free & waiting))
                owners[detections], is_free[tracks] = tracks, False

        admitted = is_strong = found.scores >= self.score_thr
        gains = overlaps - np.where(is_active, self.match_thr, self.wake_thr)
        # A sleeper that has kept moving is a fair rival of the active tracks.
        rivals = self.with_motion and not self.public
        match(gains if rivals else gains * is_active, is_strong)
        match((overlaps - LOW_SCORE_OVERLAP) * is_active, ~is_strong)
        if self.public:
            admitted = claimed(found.boxes, is_strong & (owners == UNMATCHED), _public(sample))
        if not rivals:
            match(gains * ~is_active, admitted)
        return owners, admitted

    def _overlaps(self, found: Detections) -> np.ndarray:
        tracks = self._tracks
        expected = tracks.states[:, motion.VALUE] if self.with_motion else tracks.last_boxes
        overlaps = self.overlap(expected, found.boxes)
        if found.earlier_boxes is not None:
            is_active = tracks.frames_asleep == 0
            displaced = self.overlap(tracks.last_boxes[is_active], found.earlier_boxes)
            both = (displaced + overlaps[is_active]) / 2
            overlaps[is_active] = both if self.with_motion else displaced
        return overlaps

    def _priorities(self, found: Detections) -> np.ndarray:
        tracks = self._tracks
        same_class = tracks.labels[:, None] == found.labels
        priorities = same_class * np.where(tracks.frames_asleep, SLEEPER_PRIORITY, 1.0)[:, None]
        if found.looks.size:
            priorities *= np.exp(APPEARANCE_STRICTNESS * (tracks.looks @ found.looks.T - 1))
        return priorities

    def _continue(
        self, owners: np.ndarray, found: Detections, is_matched: np.ndarray, elapsed: int
    ) -> None:
        tracks, boxes = self._tracks, found.boxes[is_matched]
        surprises = (boxes - tracks.states[owners, motion.VALUE])[tracks.frames_asleep[owners] == 0]
        corrected = motion.correct(tracks.states[owners], boxes)
        if len(surprises) >= FEWEST_WITNESSES:  # what all share is the camera's motion
            tracks.states[:, motion.VALUE, :2] += _median(surprises[:, :2])
        tracks.states[owners], tracks.last_boxes[owners] = corrected, boxes
        tracks.frames_asleep[:] += elapsed
        tracks.frames_asleep[owners] = 0
        if found.looks.size:
            change = (1 - APPEARANCE_MEMORY) * found.looks[is_matched]
            tracks.looks[owners] = _unit(APPEARANCE_MEMORY * tracks.looks[owners] + change)

    def _new_tracks(self, found: Detections, chosen: np.ndarray) -> Tracks:
        boxes = found.boxes[chosen]
        ids = self._last_id + 1 + np.arange(len(boxes))
        self._last_id += len(boxes)
        labels, looks = found.labels[chosen], found.looks[chosen]
        return Tracks(ids, labels, boxes, motion.start(boxes), looks, np.zeros_like(ids))


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64).numpy()


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def _median(rows: np.ndarray) -> np.ndarray:
    """`np.median` takes ten times as long on a few rows."""
    ordered = np.sort(rows, 0)
    return (ordered[len(rows) // 2] + ordered[(len(rows) - 1) // 2]) / 2


def _public(sample: DetDataSample) -> np.ndarray:
    if (corners := sample.get("public_bboxes")) is None:
        raise InputError("the tracker is in public mode, but the frame has no public detections")
    return centred(np.asarray(corners, np.float64).reshape(-1, 4))
