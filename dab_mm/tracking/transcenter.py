"""TransCenter (Xu et al., arXiv 2103.15145): objects as centres, tracked by their displacement."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample, TrackDataSample
from torch import Tensor

from dab_mm.inference.centres import NO_BOXES, heatmap_of, shifts_to
from dab_mm.layers import PyramidTokens
from dab_mm.layers.cells import LazyMap, patches
from dab_mm.layers.network import Network, init_transformer_weights
from dab_mm.layers.tokens import as_maps, padding_mask
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS, PartConfig, build_part
from dab_mm.tracking.base import (
    CURRENT,
    PREVIOUS,
    BaseTransCenter,
    finite_arrays,
    pair_paddings,
    placement_of,
)
from dab_mm.tracking.displacement_targets import Noise, backward_targets
from dab_mm.tracking.targets import on_device_of


class _PreviousFrame(NamedTuple):
    """What prediction keeps of a frame for the next one."""

    memory: PyramidTokens
    track_corners: np.ndarray  # [N, 4], in the original frame's pixels


@MODELS.register_module()
class TransCenter(BaseTransCenter, Network):
    """Finds objects as the peaks of a heatmap, and predicts where each was in the previous frame.

    Every token of the current frame becomes a detection query and a tracking query. One decoder
    takes the first kind to the current frame, and another the second kind to the previous frame.
    Their outputs are fused into two maps, from which the head predicts.

    Args:
        fusion: The config of both the detection and the tracking fusion.
        train_cfg: As for `BaseTransCenter`. Its `noise` has the fields of `Noise`.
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
            tracker,
            train_cfg,
            test_cfg,
            backbone=backbone,
            neck=neck,
            positional_encoding=positional_encoding,
            encoder=encoder,
            default_encoder="DeformableEncoder",
            precision=precision,
            data_preprocessor=data_preprocessor,
            init_cfg=init_cfg,
        )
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
        init_transformer_weights(
            self.encoder, self.detection_queries, self.tracking_queries, self.decoder
        )

    def loss(self, inputs: Tensor, data_samples: list[TrackDataSample]) -> dict[str, Tensor]:
        """The head's losses for pairs of frames [B, 2, 3, H, W], the current frame first."""
        frames, previous_frames = self._frames_of(data_samples)
        with self.autocast(inputs):
            paddings = pair_paddings(inputs, data_samples)
            layer_maps = self._dense_maps(inputs, paddings, all_layers=True)
            detection_maps = [detection_map for detection_map, _ in layer_maps]
            size = self._map_size(inputs, detection_maps[0])
            targets = on_device_of(inputs, self._detection_targets(frames, size))
            max_objects, noise = self.train_cfg["max_objects"], Noise(**self.train_cfg["noise"])
            previous_heatmap, gt_displacement, has_previous = on_device_of(
                inputs, backward_targets(frames, previous_frames, size, max_objects, noise)
            )
            centres = targets.objects.image_indices, targets.objects.cells
            layer_displacements = [
                self.bbox_head.displace(*(patches(x, *centres) for x in (*maps, previous_heatmap)))
                for maps in layer_maps
            ]
            losses = self.bbox_head.loss(detection_maps, targets)
            return losses | self.bbox_head.displacement_loss(
                layer_displacements, gt_displacement, has_previous
            )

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
        paddings = pair_paddings(inputs, data_samples) if padding is None else [padding, padding]
        with self.autocast(inputs):
            detection_map, tracking_map = self._dense_maps(inputs, paddings, all_layers=False)[0]
            if previous_heatmap is None:
                previous_heatmap = torch.zeros_like(detection_map[:, :1])
            displacement = self.bbox_head.displace(detection_map, tracking_map, previous_heatmap)
            return {**self.bbox_head(detection_map), "displacement": displacement}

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

    def _track_frame(
        self, image: Tensor, frame: DetDataSample, previous: _PreviousFrame | None
    ) -> _PreviousFrame:
        placement = placement_of(frame)
        memory = self.encode(image, padding_mask(image, [frame]))
        previous = previous or _PreviousFrame(memory, NO_BOXES)  # paired with itself
        detection_map, tracking_map = self._maps(memory, previous.memory)
        logits = self.bbox_head.heatmap(detection_map)[0]
        previous_corners = placement.to_input(previous.track_corners)
        previous_heatmap = upload(heatmap_of(previous_corners, logits.shape[1:]), logits)

        peaks = self._find_peaks(frame, *finite_arrays(frame, logits))
        cells = upload(peaks.cells, logits, torch.long)
        outputs = self._read_cells(cells, detection_map, tracking_map, previous_heatmap[None])
        corners, previous_cells, embeddings = finite_arrays(frame, *outputs)
        corners = placement.to_frame(corners)
        shifts = shifts_to(previous_cells, corners, placement)
        tracks = self._track(frame, peaks, corners, embeddings=embeddings, displacements=shifts)
        return _PreviousFrame(memory, tracks.bboxes.numpy().copy())

    def _maps(
        self, memory: PyramidTokens, previous_memory: PyramidTokens
    ) -> tuple[Tensor, Tensor | LazyMap]:
        """One frame's detection map and tracking map."""
        detection_queries, tracking_queries = self.queries(memory)
        decode_detection, decode_tracking = self.decoder(memory, previous_memory)
        reference_points = memory.centres()
        detection_tokens = decode_detection(detection_queries, reference_points)[-1]
        detection_map = self.detection_fusion(as_maps(detection_tokens, memory.sizes))

        def tracking_tokens(indices: Tensor | slice) -> Tensor:
            return decode_tracking(tracking_queries[:, indices], reference_points[:, indices])[-1]

        return detection_map, self._tracking_map(tracking_tokens, memory)

    def _read_cells(
        self,
        cells: Tensor,
        detection_map: Tensor,
        tracking_map: Tensor | LazyMap,
        previous_heatmap: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The corners, previous centres and embeddings of the objects at `cells` [N, 2]."""
        detection = patches(detection_map, 0, cells)
        if isinstance(tracking_map, Tensor):
            tracking = patches(tracking_map, 0, cells)
        else:
            tracking = tracking_map.patches(cells) if len(cells) else torch.empty_like(detection)
        previous_heat = patches(previous_heatmap, 0, cells)
        previous_cells = cells + self.bbox_head.displace(detection, tracking, previous_heat)
        embeddings = detection[:, 4].float()  # the middle of the 3x3 patch
        return self.bbox_head.corners_at(detection_map, cells), previous_cells, embeddings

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
