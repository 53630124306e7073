"""What both versions of TransCenter share: pairs of frames, and the way through a video."""

import logging
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from mmdet.models.mot import BaseMOTModel
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.association.clips import FrameCounter
from dab_mm.errors import InputError, not_finite
from dab_mm.inference.centres import STRIDE, TEST_CFG, Peaks, clipped, find_peaks, frame_heatmap
from dab_mm.inference.placement import FramePlacement
from dab_mm.layers.network import BaseNetwork
from dab_mm.layers.tokens import content_box, padding_mask
from dab_mm.ops.transfer import download
from dab_mm.registry import PartConfig, build_part
from dab_mm.tracking.targets import DetectionTargets, Size, detection_targets
from dab_mm.tracking.tracker import instances_of

CURRENT, PREVIOUS = 0, 1  # the order of the frames in a pair


class BaseTransCenter(BaseNetwork, BaseMOTModel):
    """A network with a `CentreHead`, whose detections go to a tracker frame by frame.

    Args:
        train_cfg: `max_objects` in a frame, and the `noise` on the previous frame's objects.
        test_cfg: At most `max_per_img` peaks of at least `score_thr` go to the tracker. With
            `clip_boxes`, their boxes end at the frame's edges.
    """

    bbox_head: Any

    def __init__(
        self,
        tracker: PartConfig | None,
        train_cfg: PartConfig | None,
        test_cfg: PartConfig | None,
        **network: Any,
    ) -> None:
        super().__init__(**network)
        self.tracker = build_part(tracker, type="TransCenterTracker")
        self.train_cfg = {"max_objects": 300, "noise": {}, **(train_cfg or {})}
        self.test_cfg = {**TEST_CFG, **(test_cfg or {})}
        self._has_warned = False
        self._frame_counter = FrameCounter()
        self._previous: Any = None

    def _frames_of(
        self, pairs: list[TrackDataSample]
    ) -> tuple[list[DetDataSample], list[DetDataSample]]:
        """The current and the previous frames, on the host."""
        return [pair[CURRENT].cpu() for pair in pairs], [pair[PREVIOUS].cpu() for pair in pairs]

    def _map_size(self, inputs: Tensor, features: Tensor) -> Size:
        """The height and width of the head's `features`, which must have a stride of `STRIDE`."""
        height, width = features.shape[2:]
        if abs(inputs.shape[-1] - STRIDE * width) >= 2 * STRIDE:
            raise InputError(
                f"the fused map is {width} cells wide for an input of {inputs.shape[-1]} pixels, "
                f"but needs a stride of {STRIDE}: the backbone's first map must have a stride of "
                f"{2 * STRIDE} with fusion.doubles_size=True, and of {STRIDE} without"
            )
        return height, width

    def _detection_targets(self, frames: list[DetDataSample], size: Size) -> DetectionTargets:
        count = max(len(frame.gt_instances) for frame in frames)
        limit = self.train_cfg["max_objects"]
        if count > limit and not self._has_warned:
            self._has_warned = True
            message = (
                f"A frame has {count} objects, and only the first {limit} of any frame are "
                "trained on. Raise model.train_cfg.max_objects to train on all."
            )
            print_log(message, "current", logging.WARNING)
        return detection_targets(frames, size, self.bbox_head.num_classes, limit)

    @torch.no_grad()
    def predict(self, inputs: Tensor, data_samples: list[TrackDataSample]) -> list[TrackDataSample]:
        """Track through the next T frames of a video, `inputs` [B, T, 3, H, W].

        Sets each frame's `pred_instances` and `pred_track_instances`, in its original pixels, and
        the `heatmap` of its unpadded part. All are on the host.
        """
        for images, video in zip(inputs, data_samples, strict=True):
            for image, frame in zip(images, video.video_data_samples, strict=True):
                if not self._frame_counter.advance(frame.get("frame_id"), frame.get("video_id")):
                    self._previous = None  # it starts a clip
                with self.autocast(image):
                    self._previous = self._track_frame(image[None], frame, self._previous)
        return data_samples

    @abstractmethod
    def _track_frame(self, image: Tensor, frame: DetDataSample, previous: Any) -> Any:
        """Detect and track in `image` [1, 3, H, W]. Returns the next frame's `previous`."""

    def _find_peaks(self, frame: DetDataSample, logits: np.ndarray) -> Peaks:
        """Those of `logits` [C, h, w], which also become the frame's `heatmap`."""
        frame.heatmap = torch.from_numpy(frame_heatmap(logits, placement_of(frame)))
        return find_peaks(logits, self.test_cfg["max_per_img"], self.test_cfg["score_thr"])

    def _track(
        self, frame: DetDataSample, peaks: Peaks, corners: np.ndarray, **cues: np.ndarray
    ) -> InstanceData:
        """Set the frame's detections, at `corners` [N, 4] in its pixels, and then its tracks."""
        if self.test_cfg["clip_boxes"]:
            corners = clipped(corners, frame.ori_shape)
        found = instances_of(bboxes=corners, scores=peaks.scores, labels=peaks.labels, **cues)
        frame.pred_instances = found
        frame.pred_track_instances = self.tracker.track(data_sample=frame)
        return frame.pred_track_instances


def placement_of(frame: DetDataSample) -> FramePlacement:
    return FramePlacement(frame.scale_factor, content_box(frame))


def finite_arrays(frame: DetDataSample, *outputs: Tensor) -> list[np.ndarray]:
    """The network's `outputs` for a frame, after one wait for its device."""
    arrays = [output.numpy() for output in download(*outputs)]
    if not all(np.isfinite(array).all() for array in arrays):
        raise not_finite([frame])
    return arrays


def pair_paddings(pairs: Tensor, samples: list[TrackDataSample] | None) -> list[Tensor | None]:
    """The padding masks of the current and of the previous frames."""
    paddings = []
    for time in (CURRENT, PREVIOUS):
        frames = [pair[time] for pair in samples or ()]
        paddings.append(padding_mask(pairs[:, time], frames))
    return paddings
