"""TransCenter v2 and Lite (Xu et al., TPAMI 2022): dense detection, and a query for each track."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models.necks import ChannelMapper
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from dab_mm.errors import InputError, not_finite
from dab_mm.layers.cells import pool_stripes, sample_map
from dab_mm.layers.network import init_transformer_weights
from dab_mm.layers.tokens import MaskedTokens, padding_mask
from dab_mm.ops.gather import widths_and_heights
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS, PartConfig, build_part
from dab_mm.tracking.base import (
    CURRENT,
    PREVIOUS,
    BaseTransCenter,
    Placement,
    centres_of,
)
from dab_mm.tracking.displacement_targets import QueryNoise, forward_targets
from dab_mm.tracking.targets import STRIDE, Size, on_device_of


class Queries(NamedTuple):
    """Q objects of the previous frame."""

    centres: Tensor  # [B, Q, 2], in cells
    points: Tensor  # [B, Q, 2]: the centres, moved onto the map, as shares of it
    features: Tensor  # [B, Q, D]: the finest level there

    @staticmethod
    def at(centres: Tensor, level: Tensor, size: Size) -> "Queries":
        """From the finest `level` [B, D, h, w], and `centres` on a map of `size`."""
        sides = widths_and_heights([size], centres)
        points = centres.clamp(min=0).minimum(sides - 1) / sides
        return Queries(centres, points, sample_map(level, points))


class _PreviousTracks(NamedTuple):
    """What prediction keeps of a frame for the next one."""

    ids: Tensor  # [N]
    centres: Tensor  # [N, 2], in the original frame's pixels
    queries: Queries


@MODELS.register_module()
class TransCenterV2(BaseTransCenter):
    """Finds objects as the peaks of a heatmap, and predicts where each track has moved to.

    The neck's levels are fused into one map, from which the head detects. Each track becomes a
    query, made of the previous frame's features at its centre, which the decoder takes to the
    current frame's levels. `predict` gives each frame the result as `track_displacements`.

    Args:
        neck: Gives a level of the decoder's width for each of its `in_channels`, or `num_outs`.
        train_cfg: As for `BaseTransCenter`. Its `noise` has the fields of `QueryNoise`.
        test_cfg: As for `BaseTransCenter`. With `embeddings_from_backbone`, a box's appearance is
            the backbone's finest map pooled in it, rather than the fused map at its centre.
    """

    def __init__(
        self,
        backbone: PartConfig,
        neck: PartConfig,
        decoder: PartConfig,
        bbox_head: PartConfig,
        fusion: PartConfig | None = None,
        tracking_queries: PartConfig | None = None,
        displacement_head: PartConfig | None = None,
        tracker: PartConfig | None = None,
        precision: str = "fp32",
        train_cfg: PartConfig | None = None,
        test_cfg: PartConfig | None = None,
        data_preprocessor: PartConfig | None = None,
        init_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__(
            tracker,
            train_cfg,
            test_cfg,
            backbone=backbone,
            neck=neck,
            precision=precision,
            data_preprocessor=data_preprocessor,
            init_cfg=init_cfg,
        )
        self.decoder = build_part(decoder, type="TrackDecoder")
        embed_dims = self.decoder.embed_dims
        num_levels = neck.get("num_outs") or len(neck["in_channels"])
        if self.decoder.num_levels > num_levels:
            raise InputError(
                f"the decoder's attention has num_levels={self.decoder.num_levels}, and the neck "
                f"gives {num_levels} levels"
            )
        self.tracking_queries = build_part(
            tracking_queries, type="QueryNetwork", embed_dims=embed_dims
        )
        self.displacement_head = build_part(
            displacement_head, type="DisplacementHead", embed_dims=embed_dims
        )
        defaults = dict(embed_dims=embed_dims, num_levels=num_levels, doubles_size=False)
        self.fusion = build_part(fusion, type="DeformableFusion", **defaults)
        self.bbox_head = build_part(
            bbox_head, type="CentreHead", in_channels=self.fusion.out_channels
        )
        init_transformer_weights(self.tracking_queries, self.decoder)

    def loss(self, inputs: Tensor, data_samples: list[TrackDataSample]) -> dict[str, Tensor]:
        """The head's losses for pairs of frames [B, 2, 3, H, W], the current frame first."""
        frames, previous_frames = self._frames_of(data_samples)
        with self.autocast(inputs):
            levels = self.extract_feat(inputs[:, CURRENT])
            features = self.fusion(levels)
            # This comes second, or autocast might cache copies of weights that take no gradient.
            previous_level = self._finest_level(inputs[:, PREVIOUS])

            size = self._map_size(inputs, features)
            targets = on_device_of(inputs, self._detection_targets(frames, size))
            max_objects = self.train_cfg["max_objects"]
            noise = QueryNoise(**self.train_cfg["noise"])
            previous_centres, gt_displacement, is_supervised, query_padding = on_device_of(
                inputs, forward_targets(frames, previous_frames, size, max_objects, noise)
            )
            queries = Queries.at(previous_centres, previous_level, size)
            padding = padding_mask(inputs[:, CURRENT], frames)
            displacement = self._displace(queries, size, levels, padding, query_padding)
            losses = self.bbox_head.loss([features], targets)
            return losses | self.bbox_head.displacement_loss(
                [displacement], gt_displacement, is_supervised
            )

    def _forward(
        self,
        inputs: Tensor,
        data_samples: list[TrackDataSample] | None = None,
        previous_centres: Tensor | None = None,
        padding: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """For pairs of frames [B, 2, 3, H, W]: the head's whole maps, the fused `features`
        [B, D, h, w], and the `displacement` [B, Q, 2] of each of the `previous_centres` [B, Q, 2].

        Both are in cells, and by default there are none. `padding` [B, H, W] is the current
        frames', and by default comes from the samples.
        """
        images = inputs[:, CURRENT]
        if padding is None:
            padding = padding_mask(images, [pair[CURRENT] for pair in data_samples or ()])
        if previous_centres is None:
            previous_centres = images.new_zeros(len(images), 0, 2)
        with self.autocast(inputs):
            levels = self.extract_feat(images)
            features = self.fusion(levels)
            size = features.shape[2], features.shape[3]
            queries = Queries.at(previous_centres, self._finest_level(inputs[:, PREVIOUS]), size)
            displacement = self._displace(queries, size, levels, padding)
            return {**self.bbox_head(features), "displacement": displacement, "features": features}

    @torch.no_grad()
    def _finest_level(self, images: Tensor) -> Tensor:
        """All that is needed of a previous frame, without the later stages where that can be."""
        if isinstance(self.neck, ChannelMapper) and hasattr(self.backbone, "finest_map"):
            return self.neck.convs[0](self.backbone.finest_map(images))
        return self.extract_feat(images)[0]

    def _displace(
        self,
        queries: Queries,
        size: Size,
        levels: Sequence[Tensor],
        padding: Tensor | None,
        query_padding: Tensor | None = None,
    ) -> Tensor:
        """How far the objects have moved, [B, Q, 2]. No gradient of it reaches the `levels`."""
        attended = [level.detach() for level in levels[: self.decoder.num_levels]]
        memory = MaskedTokens.from_maps(attended, padding)
        content = self.tracking_queries(queries.features)
        decoded = self.decoder(content, queries.points, memory, query_padding)
        return self.displacement_head(decoded, queries.features, _shares(queries.centres, size))

    def _track_frame(
        self, image: Tensor, frame: DetDataSample, previous: _PreviousTracks | None
    ) -> _PreviousTracks:
        backbone_maps = self.backbone(image)
        levels = self.apply_neck(backbone_maps)
        features = self.fusion(levels)
        size = self._map_size(image, features)
        logits, detections, _ = self._find_objects(features)
        detections.embeddings = self._embed(detections.bboxes, backbone_maps[0], features, size)
        frame.track_displacements = self._follow(previous, image, frame, levels, size)
        self._set_detections(frame, logits, detections)
        tracks = frame.pred_track_instances = self.tracker.track(data_sample=frame)

        centres = centres_of(tracks.bboxes)
        last_pixel = torch.tensor([image.shape[3], image.shape[2]]) - 1
        cells = Placement.of(frame).to_input(centres).clamp(min=0).minimum(last_pixel) / STRIDE
        queries = Queries.at(upload(cells[None], logits), levels[0], size)
        return _PreviousTracks(tracks.instances_id.clone(), centres, queries)

    def _embed(self, corners: Tensor, backbone_map: Tensor, features: Tensor, size: Size) -> Tensor:
        """The appearance [N, D] of the boxes at `corners` [N, 4], in the input's pixels."""
        if self.test_cfg.get("embeddings_from_backbone"):
            shares = _shares(corners.unflatten(1, (2, 2)) / STRIDE, size)
            return pool_stripes(backbone_map, shares.flatten(1)).float()
        centres = _shares(centres_of(corners) / STRIDE, size)
        return sample_map(features, centres[None])[0].float()

    def _follow(
        self,
        previous: _PreviousTracks | None,
        image: Tensor,
        frame: DetDataSample,
        levels: Sequence[Tensor],
        size: Size,
    ) -> InstanceData:
        """A row for each of the previous frame's tracks, on the host and in the frame's pixels."""
        if previous and len(previous.ids):
            ids, centres, queries = previous
            displacement = self._displace(queries, size, levels, padding_mask(image, [frame]))
            moved_cells = (queries.centres + displacement)[0].cpu()
            displacements = Placement.of(frame).to_frame(STRIDE * moved_cells) - centres
        else:
            ids = torch.zeros(0, dtype=torch.long)
            centres = displacements = torch.zeros(0, 2)
        if not displacements.isfinite().all():
            raise not_finite([frame])
        return InstanceData(instances_id=ids, previous_centres=centres, displacements=displacements)


def _shares(cells: Tensor, size: Size) -> Tensor:
    """From positions [..., 2] on a map of `size` to shares of its sides, from 0 to 1."""
    return (cells / widths_and_heights([size], cells)).clamp(0, 1)
