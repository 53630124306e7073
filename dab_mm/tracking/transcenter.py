"""TransCenter (Xu et al., arXiv 2103.15145): objects as centres, tracked by their displacement."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models.mot import BaseMOTModel
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.errors import not_finite
from dab_mm.layers import PyramidTokens
from dab_mm.layers.network import Network, init_transformer_weights
from dab_mm.layers.tokens import as_maps, content_box, padding_mask
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS, PartConfig, build_part
from dab_mm.tracking.clips import ClipClock
from dab_mm.tracking.head import Features
from dab_mm.tracking.targets import STRIDE, Noise, heatmap_of, make_targets


class _Past(NamedTuple):
    memory: PyramidTokens
    boxes: Tensor  # the tracks' corners, in the original frame's pixels


@MODELS.register_module()
class TransCenter(Network, BaseMOTModel):
    """Inputs are [B, T, 3, H, W]: to train on, the current and then the previous frame; to
    predict on, the next frames of one video.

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
            "DeformableEncoder",
            precision,
            data_preprocessor=data_preprocessor,
            init_cfg=init_cfg,
        )
        self.train_cfg = {"max_objects": 300, "noise": {}, **(train_cfg or {})}
        self.test_cfg = {"max_per_img": 300, "score_thr": 0.1, **(test_cfg or {})}
        width, levels = self.encoder.embed_dims, self.encoder.num_levels
        self.detection_queries = build_part(
            detection_queries, type="QueryNetwork", embed_dims=width
        )
        self.tracking_queries = build_part(
            tracking_queries, type="LinearQueryNetwork", embed_dims=width
        )
        self.decoder = build_part(decoder, type="DualDeformableDecoder")
        self.detection_fusion, self.tracking_fusion = (
            build_part(fusion, type="DeformableFusion", embed_dims=width, num_levels=levels)
            for _ in range(2)
        )
        self.bbox_head = build_part(
            bbox_head, type="TransCenterHead", in_channels=self.detection_fusion.out_channels
        )
        self.tracker = build_part(tracker, type="TransCenterTracker")
        init_transformer_weights(
            self.encoder, self.detection_queries, self.tracking_queries, self.decoder
        )
        self._crowd_reported = False
        self._clock = ClipClock()
        self._past: _Past | None = None

    def _queries(self, memory: PyramidTokens) -> tuple[Tensor, Tensor]:
        detection_queries = self.detection_queries(memory.content.detach())
        return detection_queries, self.tracking_queries(detection_queries.detach())

    def _dense_features(
        self, pairs: Tensor, paddings: Sequence[Tensor | None], layers: slice
    ) -> list[tuple[Tensor, Tensor]]:
        """The detection map and the tracking map after each of the decoder's `layers`."""
        memory = self.encode(pairs[:, 0], paddings[0])
        with torch.no_grad():  # second, or autocast may cache weights that take no gradient
            previous = self.encode(pairs[:, 1], paddings[1])
        detection_queries, tracking_queries = self._queries(memory)
        detect, track = self.decoder(memory, previous)
        centres = memory.centres()
        outputs = detect(detection_queries, centres), track(tracking_queries, centres)
        return [
            (
                self.detection_fusion(as_maps(detected, memory.sizes)),
                self.tracking_fusion(as_maps(tracked, memory.sizes)),
            )
            for detected, tracked in list(zip(*outputs, strict=True))[layers]
        ]

    def _forward(
        self,
        inputs: Tensor,
        data_samples: list[TrackDataSample] | None = None,
        previous_heatmap: Tensor | None = None,
        padding: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The last layer's outputs as whole maps, for pairs of frames.

        `previous_heatmap` [B, 1, H / 4, W / 4] is blank by default. `padding` [B, H, W] is both
        frames', and by default comes from the samples.
        """
        paddings = _paddings(inputs, data_samples) if padding is None else [padding, padding]
        with self.autocast(inputs):
            ((detection, tracking),) = self._dense_features(inputs, paddings, slice(-1, None))
            if previous_heatmap is None:
                previous_heatmap = torch.zeros_like(detection[:, :1])
            return self.bbox_head(Features(detection, tracking, previous_heatmap))

    def _report_crowd(self, count: int) -> None:
        limit = self.train_cfg["max_objects"]
        if count > limit and not self._crowd_reported:
            self._crowd_reported = True
            message = (
                f"A frame has {count} objects, and only the first {limit} of any frame are "
                "trained on. Raise model.train_cfg.max_objects to train on all."
            )
            print_log(message, "current", logging.WARNING)

    def loss(self, inputs: Tensor, data_samples: list[TrackDataSample]) -> dict[str, Tensor]:
        self._report_crowd(max(len(pair[0].gt_instances) for pair in data_samples))
        with self.autocast(inputs):
            maps = self._dense_features(inputs, _paddings(inputs, data_samples), slice(None))
            targets = make_targets(
                frames=[pair[0] for pair in data_samples],
                previous_frames=[pair[1] for pair in data_samples],
                size=(maps[0][0].shape[2], maps[0][0].shape[3]),
                num_classes=self.bbox_head.num_classes,
                max_objects=self.train_cfg["max_objects"],
                noise=Noise(**self.train_cfg["noise"]),
            )
            layers = [Features(*layer, targets.previous_heatmap) for layer in maps]
            return self.bbox_head.loss(layers, targets)

    @torch.no_grad()
    def predict(self, inputs: Tensor, data_samples: list[TrackDataSample]) -> list[TrackDataSample]:
        """Set each frame's `pred_instances` and `pred_track_instances`, in its original pixels, and
        the `heatmap` of its picture.
        """
        for images, video in zip(inputs, data_samples, strict=True):
            for image, frame in zip(images, video.video_data_samples, strict=True):
                self._track(image[None], frame)
        return data_samples

    def _track(self, image: Tensor, frame: DetDataSample) -> None:
        scale = upload([*frame.scale_factor] * 2, image)
        origin = upload([*content_box(frame)[:2]] * 2, image)
        with self.autocast(image):
            memory = self.encode(image, padding_mask(image, [frame]))
            if not self._clock.advance(frame) or self._past is None:
                self._past = _Past(memory, image.new_zeros(0, 4))
            logits, peaks = self._peaks(
                memory, self._past.memory, self._past.boxes * scale + origin
            )
        if not (logits.isfinite().all() & peaks.bboxes.isfinite().all()):
            raise not_finite([frame])
        peaks.bboxes = (peaks.bboxes - origin) / scale
        peaks.displacements = peaks.displacements / scale[:2]
        left, top, right, bottom = (edge // STRIDE for edge in content_box(frame))
        frame.heatmap = logits[:, top : bottom + 1, left : right + 1].amax(0).sigmoid()
        frame.pred_instances = peaks
        frame.pred_track_instances = self.tracker.track(data_sample=frame)
        self._past = _Past(memory, frame.pred_track_instances.bboxes.clone())

    def _peaks(
        self, memory: PyramidTokens, previous: PyramidTokens, boxes: Tensor
    ) -> tuple[Tensor, InstanceData]:
        """A frame's heatmap and peaks. Its tracking map is computed only where they need it."""
        detection_queries, tracking_queries = self._queries(memory)
        detect, track = self.decoder(memory, previous)
        centres = memory.centres()
        detected = detect(detection_queries, centres)[-1]
        detection = self.detection_fusion(as_maps(detected, memory.sizes))

        def tracked(tokens: Tensor | slice) -> Tensor:
            return track(tracking_queries[:, tokens], centres[:, tokens])[-1]

        (height, width), *coarser_sizes = memory.sizes
        tracking = self.tracking_fusion.lazily(
            size=(height, width),
            finest=lambda cells: tracked(cells[:, 1] * width + cells[:, 0])[0],
            coarser=as_maps(tracked(slice(height * width, None)), coarser_sizes),
        )
        previous_heatmap = heatmap_of(boxes, tracking.size)[None]
        logits = self.bbox_head.heatmap(detection)[0]
        return logits, self.bbox_head.predict(
            logits, detection, tracking, previous_heatmap, **self.test_cfg
        )


def _paddings(pairs: Tensor, samples: list[TrackDataSample] | None) -> list[Tensor | None]:
    return [padding_mask(pairs[:, t], [pair[t] for pair in samples or ()]) for t in range(2)]
