"""TransCenter (Xu et al., arXiv 2103.15145): objects as centres, tracked by their displacement."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from mmdet.models.mot import BaseMOTModel
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.errors import not_finite
from dab_mm.layers import PyramidTokens
from dab_mm.layers.cells import LazyMap
from dab_mm.layers.network import Network, init_transformer_weights
from dab_mm.layers.tokens import as_maps, content_box, padding_mask
from dab_mm.ops.transfer import download_instances, upload
from dab_mm.registry import MODELS, PartConfig, build_part
from dab_mm.tracking.clips import FrameCounter
from dab_mm.tracking.head import NO_PEAK, Features
from dab_mm.tracking.targets import STRIDE, Noise, heatmap_of, make_targets

CURRENT, PREVIOUS = 0, 1  # the order of the frames in a pair


class _PreviousFrame(NamedTuple):
    """What prediction keeps of a frame for the next one."""

    memory: PyramidTokens
    track_corners: Tensor  # [N, 4], in the original frame's pixels


@MODELS.register_module()
class TransCenter(Network, BaseMOTModel):
    """Finds objects as the peaks of a heatmap, and predicts where each was in the previous frame.

    Every token of the current frame becomes a detection query and a tracking query. One decoder
    takes the first kind to the current frame, and another the second kind to the previous frame.
    Their outputs are fused into two maps, from which the head predicts.

    Args:
        fusion: The config of both the detection and the tracking fusion.
        train_cfg: `max_objects` in a frame, and the `noise` of the previous heatmap.
        test_cfg: At most `max_per_img` peaks of at least `score_thr` go to the tracker.
    """

    def __init__(
        self,
        backbone: PartConfig,
        neck: PartConfig,
        positional_encoding: PartConfig,
        encoder: PartConfig,
        decoder: PartConfig,
        bbox_head: PartConfig,
        detection_queries: PartConfig | None = None,
        tracking_queries: PartConfig | None = None,
        fusion: PartConfig | None = None,
        tracker: PartConfig | None = None,
        precision: str = "fp32",
        train_cfg: PartConfig | None = None,
        test_cfg: PartConfig | None = None,
        data_preprocessor: PartConfig | None = None,
        init_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__(
            backbone,
            neck,
            positional_encoding,
            encoder,
            default_encoder="DeformableEncoder",
            precision=precision,
            data_preprocessor=data_preprocessor,
            init_cfg=init_cfg,
        )
        self.train_cfg = {"max_objects": 300, "noise": {}, **(train_cfg or {})}
        self.test_cfg = {"max_per_img": 300, "score_thr": 0.1, **(test_cfg or {})}
        embed_dims, num_levels = self.encoder.embed_dims, self.encoder.num_levels
        self.detection_queries = build_part(
            detection_queries, type="QueryNetwork", embed_dims=embed_dims
        )
        self.tracking_queries = build_part(
            tracking_queries, type="LinearQueryNetwork", embed_dims=embed_dims
        )
        self.decoder = build_part(decoder, type="DualDeformableDecoder")
        defaults = dict(type="DeformableFusion", embed_dims=embed_dims, num_levels=num_levels)
        self.detection_fusion = build_part(fusion, **defaults)
        self.tracking_fusion = build_part(fusion, **defaults)
        self.bbox_head = build_part(
            bbox_head, type="TransCenterHead", in_channels=self.detection_fusion.out_channels
        )
        self.tracker = build_part(tracker, type="TransCenterTracker")
        init_transformer_weights(
            self.encoder, self.detection_queries, self.tracking_queries, self.decoder
        )
        self._has_warned = False
        self._frame_counter = FrameCounter()
        self._previous: _PreviousFrame | None = None

    def loss(self, inputs: Tensor, data_samples: list[TrackDataSample]) -> dict[str, Tensor]:
        """The head's losses for pairs of frames [B, 2, 3, H, W], the current frame first."""
        frames = [pair[CURRENT].cpu() for pair in data_samples]
        previous_frames = [pair[PREVIOUS].cpu() for pair in data_samples]
        self._warn_of_dropped_objects(frames)
        with self.autocast(inputs):
            layer_maps = self._dense_maps(inputs, _paddings(inputs, data_samples), all_layers=True)
            height, width = layer_maps[0][0].shape[2:]
            targets = make_targets(
                frames,
                previous_frames,
                size=(height, width),
                num_classes=self.bbox_head.num_classes,
                max_objects=self.train_cfg["max_objects"],
                noise=Noise(**self.train_cfg["noise"]),
            ).on_device_of(inputs)
            layer_features = [Features(*maps, targets.previous_heatmap) for maps in layer_maps]
            return self.bbox_head.loss(layer_features, targets)

    def _forward(
        self,
        inputs: Tensor,
        data_samples: list[TrackDataSample] | None = None,
        previous_heatmap: Tensor | None = None,
        padding: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The last layer's outputs as whole maps, for pairs of frames [B, 2, 3, H, W].

        `previous_heatmap` [B, 1, H / 4, W / 4] is blank by default. `padding` [B, H, W] is both
        frames', and by default comes from the samples.
        """
        paddings = _paddings(inputs, data_samples) if padding is None else [padding, padding]
        with self.autocast(inputs):
            detection_map, tracking_map = self._dense_maps(inputs, paddings, all_layers=False)[0]
            if previous_heatmap is None:
                previous_heatmap = torch.zeros_like(detection_map[:, :1])
            return self.bbox_head(Features(detection_map, tracking_map, previous_heatmap))

    def queries(self, memory: PyramidTokens) -> tuple[Tensor, Tensor]:
        """The detection queries and the tracking queries, [B, S, D] each."""
        detection_queries = self.detection_queries(memory.content.detach())
        tracking_queries = self.tracking_queries(detection_queries.detach())
        return detection_queries, tracking_queries

    def _dense_maps(
        self, pairs: Tensor, paddings: Sequence[Tensor | None], all_layers: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """The detection map and the tracking map after every decoder layer, or only the last."""
        memory = self.encode(pairs[:, CURRENT], paddings[CURRENT])
        # This one comes second, or autocast might cache copies of weights that take no gradient.
        with torch.no_grad():
            previous_memory = self.encode(pairs[:, PREVIOUS], paddings[PREVIOUS])

        detection_queries, tracking_queries = self.queries(memory)
        decode_detection, decode_tracking = self.decoder(memory, previous_memory)
        reference_points = memory.centres()
        detection_outputs = decode_detection(detection_queries, reference_points)
        tracking_outputs = decode_tracking(tracking_queries, reference_points)

        layer_outputs = list(zip(detection_outputs, tracking_outputs, strict=True))
        layer_maps = []
        for detection_tokens, tracking_tokens in layer_outputs[0 if all_layers else -1 :]:
            detection_map = self.detection_fusion(as_maps(detection_tokens, memory.sizes))
            tracking_map = self.tracking_fusion(as_maps(tracking_tokens, memory.sizes))
            layer_maps.append((detection_map, tracking_map))
        return layer_maps

    def _warn_of_dropped_objects(self, frames: list[DetDataSample]) -> None:
        count = max(len(frame.gt_instances) for frame in frames)
        limit = self.train_cfg["max_objects"]
        if count > limit and not self._has_warned:
            self._has_warned = True
            message = (
                f"A frame has {count} objects, and only the first {limit} of any frame are "
                "trained on. Raise model.train_cfg.max_objects to train on all."
            )
            print_log(message, "current", logging.WARNING)

    @torch.no_grad()
    def predict(self, inputs: Tensor, data_samples: list[TrackDataSample]) -> list[TrackDataSample]:
        """Track through the next T frames of a video, `inputs` [B, T, 3, H, W].

        Sets each frame's `pred_instances` and `pred_track_instances`, in its original pixels and on
        the host, and the `heatmap` of its unpadded part.
        """
        for images, video in zip(inputs, data_samples, strict=True):
            for image, frame in zip(images, video.video_data_samples, strict=True):
                self._track_frame(image[None], frame)
        return data_samples

    def _track_frame(self, image: Tensor, frame: DetDataSample) -> None:
        # These two take corners from the original frame's pixels to the input's.
        scale = torch.tensor([*frame.scale_factor] * 2, dtype=torch.float32)
        origin = torch.tensor([*content_box(frame)[:2]] * 2, dtype=torch.float32)
        with self.autocast(image):
            memory = self.encode(image, padding_mask(image, [frame]))
            starts_clip = self._frame_counter.advance(frame) == 0
            if starts_clip or self._previous is None:  # the frame is paired with itself
                self._previous = _PreviousFrame(memory, torch.zeros(0, 4))
            previous_corners = self._previous.track_corners * scale + origin
            logits, detections = self._detect(memory, self._previous.memory, previous_corners)
        detections = download_instances(detections)
        if not (logits.isfinite().all() and detections.bboxes.isfinite().all()):
            raise not_finite([frame])

        detections = detections[detections.scores != NO_PEAK]
        detections.bboxes = (detections.bboxes - origin) / scale
        detections.displacements = detections.displacements / scale[:2]
        left, top, right, bottom = (edge // STRIDE for edge in content_box(frame))
        frame.heatmap = logits[:, top : bottom + 1, left : right + 1].amax(0).sigmoid()
        frame.pred_instances = detections
        frame.pred_track_instances = self.tracker.track(data_sample=frame)
        self._previous = _PreviousFrame(memory, frame.pred_track_instances.bboxes.clone())

    def _detect(
        self, memory: PyramidTokens, previous_memory: PyramidTokens, previous_corners: Tensor
    ) -> tuple[Tensor, InstanceData]:
        """One frame's heatmap logits [C, h, w], and the detections at their peaks."""
        detection_queries, tracking_queries = self.queries(memory)
        decode_detection, decode_tracking = self.decoder(memory, previous_memory)
        reference_points = memory.centres()
        detection_tokens = decode_detection(detection_queries, reference_points)[-1]
        detection_map = self.detection_fusion(as_maps(detection_tokens, memory.sizes))

        def tracking_tokens(indices: Tensor | slice) -> Tensor:
            return decode_tracking(tracking_queries[:, indices], reference_points[:, indices])[-1]

        tracking_map = self._tracking_map(tracking_tokens, memory)
        size = detection_map.shape[2], detection_map.shape[3]
        previous_heatmap = upload(heatmap_of(previous_corners, size)[None], memory.content)
        logits = self.bbox_head.heatmap(detection_map)[0]
        detections = self.bbox_head.predict(
            logits, detection_map, tracking_map, previous_heatmap, **self.test_cfg
        )
        return logits, detections

    def _tracking_map(
        self, tokens_at: Callable[[Tensor | slice], Tensor], memory: PyramidTokens
    ) -> Tensor | LazyMap:
        """A CPU computes it only around the peaks. A GPU would wait longer than that saves."""
        if not memory.content.is_cpu:
            return self.tracking_fusion(as_maps(tokens_at(slice(None)), memory.sizes))
        (height, width), *coarser_sizes = memory.sizes
        return self.tracking_fusion.lazily(
            size=(height, width),
            finest=lambda cells: tokens_at(cells[:, 1] * width + cells[:, 0])[0],
            coarser=as_maps(tokens_at(slice(height * width, None)), coarser_sizes),
        )


def _paddings(pairs: Tensor, samples: list[TrackDataSample] | None) -> list[Tensor | None]:
    """The padding masks of the current and of the previous frames."""
    paddings = []
    for time in (CURRENT, PREVIOUS):
        frames = [pair[time] for pair in samples or ()]
        paddings.append(padding_mask(pairs[:, time], frames))
    return paddings
