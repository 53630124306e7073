"""`dab_mm.association` behind the interface of MMDetection's trackers."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dab_mm.association.authors import AuthorsAssociation
from dab_mm.association.default import DefaultAssociation
from dab_mm.association.frames import DEFAULT_FRAME_RATE, Association, Frame
from dab_mm.association.settings import TrackerSettings
from dab_mm.errors import InputError
from dab_mm.ops.transfer import download_instances
from dab_mm.registry import MODELS
from dab_mm.tracking.clips import FrameCounter


@MODELS.register_module()
class TransCenterTracker:
    """An online tracker with `mmdet.ByteTracker`'s `track`, for TransCenter or any detector.

    `settings` are the fields of `TrackerSettings`.
    """

    _association: Association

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
        have `embeddings` [M, D] and `displacements` [M, 2]. It may have `track_displacements`, with
        the `instances_id` [N] of the last result and their forward `displacements` [N, 2], and the
        metainfo `image`: the frame in BGR, in the boxes' pixels. The result is on the host.
        """
        pred = download_instances(data_sample.pred_instances)
        elapsed_frames = self._frame_counter.advance(data_sample)
        if elapsed_frames == 0:  # a new clip
            kind = AuthorsAssociation if self.settings.is_authors else DefaultAssociation
            self._association = kind(self.settings)
        frame = Frame(
            corners=_to_numpy(pred.bboxes),
            scores=_to_numpy(pred.scores),
            labels=pred.labels.numpy(),
            embeddings=_to_numpy(pred.embeddings, torch.float32)
            if hasattr(pred, "embeddings")
            else None,
            displacements=_to_numpy(pred.displacements) if hasattr(pred, "displacements") else None,
            track_displacements=_track_displacements(data_sample),
            public_corners=_public_corners(data_sample) if self.settings.public else None,
            image=data_sample.get("image"),
            size=data_sample.get("ori_shape"),
            frame_rate=data_sample.get("frame_rate") or DEFAULT_FRAME_RATE,
            elapsed_frames=elapsed_frames or 1,
        )
        indices, ids, labels = map(torch.from_numpy, self._association.update(frame))
        bboxes, scores = pred.bboxes.index_select(0, indices), pred.scores.index_select(0, indices)
        return _instances(bboxes=bboxes, scores=scores, labels=labels, instances_id=ids)


def _instances(**columns: torch.Tensor) -> InstanceData:
    """Its constructor compares the columns' lengths, which takes a fifth of a tracked frame."""
    instances = InstanceData()
    for name, column in columns.items():
        instances.set_field(column, name)
    return instances


def _to_numpy(tensor: torch.Tensor, dtype: torch.dtype = torch.float64) -> np.ndarray:
    return tensor.detach().to(dtype).numpy()


def _track_displacements(sample: DetDataSample) -> dict[int, np.ndarray] | None:
    if (tracks := sample.get("track_displacements")) is None:
        return None
    tracks = download_instances(tracks)
    return dict(zip(tracks.instances_id.tolist(), _to_numpy(tracks.displacements), strict=True))


def _public_corners(sample: DetDataSample) -> np.ndarray:
    if (corners := sample.get("public_bboxes")) is None:
        raise InputError("the tracker is in public mode, but the frame has no public detections")
    return np.asarray(corners, np.float64).reshape(-1, 4)
