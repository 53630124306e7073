"""`dab_mm.association` behind the interface of MMDetection's trackers."""

from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from dab_mm.association.frames import DEFAULT_FRAME_RATE, Frame
from dab_mm.association.online import OnlineTracker
from dab_mm.association.settings import TrackerSettings
from dab_mm.ops.gather import at_least_float32
from dab_mm.ops.transfer import download_instances
from dab_mm.registry import MODELS


@MODELS.register_module()
class TransCenterTracker(OnlineTracker):
    """An online tracker with `mmdet.ByteTracker`'s `track`, for TransCenter or any detector.

    `settings` are the fields of `TrackerSettings`.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(TrackerSettings(**settings))

    def track(self, data_sample: DetDataSample, **unused: object) -> InstanceData:
        """The sample's detections that belong to a track, with their `instances_id`, from 1.

        Its `pred_instances` have corners `bboxes` [M, 4], `scores` [M] and `labels` [M], and may
        have `embeddings` [M, D] and `displacements` [M, 2]. It may have `track_displacements`, with
        the `instances_id` [N] of the last result and their forward `displacements` [N, 2], and the
        metainfo `image`: the frame in BGR, in the boxes' pixels. The result is on the host.
        """
        place = data_sample.get("frame_id"), data_sample.get("video_id")
        boxes, ids, scores, labels = self.update(frame_of(data_sample), *place)
        return instances_of(bboxes=boxes, scores=scores, labels=labels, instances_id=ids)


def frame_of(sample: DetDataSample) -> Frame:
    """A sample's detections, and all else that it says of its frame."""
    pred = download_instances(sample.pred_instances)
    track_displacements = previous_centres = public_corners = None
    if (tracks := sample.get("track_displacements")) is not None:
        tracks = download_instances(tracks)
        ids, displacements = tracks.instances_id.tolist(), _to_numpy(tracks.displacements)
        track_displacements = dict(zip(ids, displacements, strict=True))
        previous_centres = _array_in(tracks, "previous_centres")
    if (corners := sample.get("public_bboxes")) is not None:
        public_corners = np.asarray(corners, np.float64).reshape(-1, 4)
    return Frame(
        corners=_to_numpy(pred.bboxes),
        scores=_to_numpy(pred.scores),
        labels=pred.labels.numpy(),
        embeddings=_array_in(pred, "embeddings"),
        displacements=_array_in(pred, "displacements"),
        track_displacements=track_displacements,
        previous_centres=previous_centres,
        heatmap=_array_in(sample, "heatmap"),
        public_corners=public_corners,
        image=sample.get("image"),
        size=sample.get("ori_shape"),
        frame_rate=sample.get("frame_rate") or DEFAULT_FRAME_RATE,
    )


def instances_of(**columns: np.ndarray) -> InstanceData:
    """Its constructor compares the columns' lengths, which takes a fifth of a tracked frame."""
    instances = InstanceData()
    for name, column in columns.items():
        instances.set_field(torch.from_numpy(column), name)
    return instances


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """In at least float32, since NumPy has no bfloat16."""
    return at_least_float32(tensor.detach()).numpy()


def _array_in(fields: DetDataSample | InstanceData, name: str) -> np.ndarray | None:
    return _to_numpy(getattr(fields, name)) if hasattr(fields, name) else None
