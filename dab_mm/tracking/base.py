"""What both versions of TransCenter share: pairs of frames, and the way through a video."""

import logging
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from mmdet.models.mot import BaseMOTModel
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.errors import InputError, not_finite
from dab_mm.layers.network import BaseNetwork
from dab_mm.layers.tokens import content_box, padding_mask
from dab_mm.ops.transfer import download
from dab_mm.registry import PartConfig, build_part
from dab_mm.tracking.clips import FrameCounter
from dab_mm.tracking.head import NO_PEAK
from dab_mm.tracking.targets import STRIDE, DetectionTargets, Size, detection_targets

CURRENT, PREVIOUS = 0, 1  # the order of the frames in a pair


class Placement(NamedTuple):
    """Where a frame lies in the model's input. It moves points [N, 2] and corners [N, 4]."""

    scale: Tensor  # [2]
    origin: Tensor  # [2]

    @staticmethod
    def of(frame: DetDataSample) -> "Placement":
        scale = torch.tensor(frame.scale_factor, dtype=torch.float32)
        return Placement(scale, torch.tensor(content_box(frame)[:2], dtype=torch.float32))

    def to_input(self, points: Tensor) -> Tensor:
        return (points.reshape(-1, 2) * self.scale + self.origin).view_as(points)

    def to_frame(self, points: Tensor) -> Tensor:
        return ((points.reshape(-1, 2) - self.origin) / self.scale).view_as(points)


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
        self.test_cfg = {"max_per_img": 300, "score_thr": 0.1, **(test_cfg or {})}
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

        Sets each frame's `pred_instances` and `pred_track_instances`, in its original pixels and on
        the host, and the `heatmap` of its unpadded part.
        """
        for images, video in zip(inputs, data_samples, strict=True):
            for image, frame in zip(images, video.video_data_samples, strict=True):
                if self._frame_counter.advance(frame) == 0:  # it starts a clip
                    self._previous = None
                with self.autocast(image):
                    self._previous = self._track_frame(image[None], frame, self._previous)
        return data_samples

    @abstractmethod
    def _track_frame(self, image: Tensor, frame: DetDataSample, previous: Any) -> Any:
        """Detect and track in `image` [1, 3, H, W]. Returns the next frame's `previous`."""

    def _find_objects(self, features: Tensor) -> tuple[Tensor, InstanceData, Tensor]:
        """From `features` [1, D, h, w] to logits [C, h, w], detections, and their cells [N, 2]."""
        logits = self.bbox_head.heatmap(features)[0]
        limits = self.test_cfg["max_per_img"], self.test_cfg["score_thr"]
        return logits, *self.bbox_head.predict(logits, features, *limits)

    def _set_detections(self, frame: DetDataSample, logits: Tensor, found: InstanceData) -> None:
        """Set the frame's `heatmap` and `pred_instances`, after one wait for the device."""
        fields = dict(found.items())
        is_finite, *columns = download(logits.isfinite().all(), *fields.values())
        detections = InstanceData(**dict(zip(fields, columns, strict=True)))
        if not (is_finite and detections.bboxes.isfinite().all()):
            raise not_finite([frame])

        detections = detections[detections.scores != NO_PEAK]
        detections.bboxes = Placement.of(frame).to_frame(detections.bboxes)
        if self.test_cfg.get("clip_boxes"):
            limits = torch.tensor([*frame.ori_shape[1::-1]] * 2)
            detections.bboxes = detections.bboxes.clamp(min=0).minimum(limits)
        frame.pred_instances = detections
        left, top, right, bottom = (edge // STRIDE for edge in content_box(frame))
        frame.heatmap = logits[:, top : bottom + 1, left : right + 1].amax(0).sigmoid()


def pair_paddings(pairs: Tensor, samples: list[TrackDataSample] | None) -> list[Tensor | None]:
    """The padding masks of the current and of the previous frames."""
    paddings = []
    for time in (CURRENT, PREVIOUS):
        frames = [pair[time] for pair in samples or ()]
        paddings.append(padding_mask(pairs[:, time], frames))
    return paddings


def centres_of(corners: Tensor) -> Tensor:
    """From [N, 4] to [N, 2]."""
    return (corners[:, :2] + corners[:, 2:]) / 2
