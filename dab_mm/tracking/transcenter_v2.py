"""TransCenter v2 and Lite (Xu et al., TPAMI 2022): dense detection, and a query for each track."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.models.necks import ChannelMapper
from mmdet.structures import DetDataSample, TrackDataSample
from torch import Tensor

from dab_mm.errors import InputError
from dab_mm.inference.appearance import CENTRE, STRIPES
from dab_mm.inference.centres import (
    NO_BOXES,
    STRIDE,
    centres_of,
    query_cells,
    query_points,
    shifts_to,
)
from dab_mm.layers.cells import embed_boxes, sample_map
from dab_mm.layers.network import init_transformer_weights
from dab_mm.layers.tokens import MaskedTokens, padding_mask
from dab_mm.ops.gather import widths_and_heights
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS, PartConfig, build_part
from dab_mm.tracking.base import (
    CURRENT,
    PREVIOUS,
    BaseTransCenter,
    finite_arrays,
    placement_of,
)
from dab_mm.tracking.displacement_targets import QueryNoise, forward_targets
from dab_mm.tracking.targets import Size, on_device_of
from dab_mm.tracking.tracker import instances_of


class Queries(NamedTuple):
    """Q objects of the previous frame."""

    centres: Tensor  # [B, Q, 2], in cells
    points: Tensor  # [B, Q, 2]: the centres, moved onto the map, as shares of it
    features: Tensor  # [B, Q, D]: the finest level there

    @staticmethod
    def at(centres: Tensor, level: Tensor, size: Size) -> "Queries":
        """From the finest `level` [B, D, h, w], and `centres` on a map of `size`."""
        points = query_points(centres, widths_and_heights([size], centres))
        return Queries(centres, points, sample_map(level, points))


class _PreviousTracks(NamedTuple):
    """What prediction keeps of a frame for the next one."""

    ids: np.ndarray  # [N]
    corners: np.ndarray  # [N, 4], in the original frame's pixels
    queries: Queries | None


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
        placement = placement_of(frame)
        previous = previous or _PreviousTracks(np.zeros(0, np.int64), NO_BOXES, None)
        backbone_maps = self.backbone(image)
        levels = self.apply_neck(backbone_maps)
        features = self.fusion(levels)
        size = self._map_size(image, features)
        moved = self._follow(previous.queries, image, frame, levels, size)
        logits, moved_cells = finite_arrays(frame, self.bbox_head.heatmap(features)[0], moved)
        frame.track_displacements = instances_of(
            instances_id=previous.ids,
            previous_centres=centres_of(previous.corners),
            displacements=shifts_to(moved_cells, previous.corners, placement),
        )

        peaks = self._find_peaks(frame, logits)
        boxes = self.bbox_head.corners_at(features, upload(peaks.cells, image, torch.long))
        embedded = self._embed(boxes, backbone_maps[0], features, size)
        corners, embeddings = finite_arrays(frame, boxes, embedded)
        tracks = self._track(frame, peaks, placement.to_frame(corners), embeddings=embeddings)

        ids, corners = tracks.instances_id.numpy().copy(), tracks.bboxes.numpy().copy()
        cells = query_cells(placement.to_input(corners), (image.shape[2], image.shape[3]))
        queries = Queries.at(upload(cells[None], moved), levels[0], size) if len(ids) else None
        return _PreviousTracks(ids, corners, queries)

    def _embed(self, corners: Tensor, backbone_map: Tensor, features: Tensor, size: Size) -> Tensor:
        """The appearance [N, D] of the boxes at `corners` [N, 4], in the input's pixels."""
        shares = corners / (STRIDE * widths_and_heights([size], corners)).repeat(1, 2)
        if self.test_cfg["embeddings_from_backbone"]:
            return embed_boxes(backbone_map, shares, STRIPES)
        return embed_boxes(features, shares, CENTRE)

    def _follow(
        self,
        queries: Queries | None,
        image: Tensor,
        frame: DetDataSample,
        levels: Sequence[Tensor],
        size: Size,
    ) -> Tensor:
        """Where the previous frame's tracks are now, [N, 2] in cells."""
        if queries is None:
            return image.new_zeros(0, 2)
        displacement = self._displace(queries, size, levels, padding_mask(image, [frame]))
        return (queries.centres + displacement)[0]


def _shares(cells: Tensor, size: Size) -> Tensor:
    """From positions [..., 2] on a map of `size` to shares of its sides, from 0 to 1."""
    return (cells / widths_and_heights([size], cells)).clamp(0, 1)
