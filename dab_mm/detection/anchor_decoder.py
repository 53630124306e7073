"""The decoders that refine an anchor for each query: DAB-DETR's, and the deformable ones."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dab_mm.detection.anchors import FINE_LOGIT_EPS, LOGIT_EPS, refine
from dab_mm.detection.conditional_decoder import build_query_scale, layer_scale, mark_later_layers
from dab_mm.detection.decoder import Decoder
from dab_mm.detection.decoder_layers import ConditionalDecoderLayer, DeformableDecoderLayer
from dab_mm.errors import InputError
from dab_mm.layers import MLP, ModulatedHWCrossAttention, PyramidTokens
from dab_mm.layers.position import anchor_sine_embedding
from dab_mm.layers.tokens import Memory
from dab_mm.registry import MODELS

MAX_SIZE_RATIO_IN_FLOAT16 = 1000  # an anchor of less than a pixel would overflow


class RefiningDecoder(Decoder):
    """Each layer attends where its anchor is, and then moves it. A subclass adds `forward`.

    Args:
        look_ahead: Let a layer's box loss also train the move that gave it its anchor.
        query_dim: 4 for anchor boxes, or 2 for points.
        iter_update: Move the anchors after each layer.
        logit_eps: How far from 0 and 1 an anchor is kept when its logit is taken.
        settings: `Decoder`'s arguments.
    """

    def __init__(
        self,
        look_ahead: bool = False,
        query_dim: int = 4,
        iter_update: bool = True,
        logit_eps: float = LOGIT_EPS,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if query_dim not in (2, 4):
            raise InputError(f"query_dim must be 2 or 4, not {query_dim!r}")
        self.query_dim, self.logit_eps = query_dim, logit_eps
        self.iter_update, self.look_ahead = iter_update, look_ahead

    def run_layers(
        self,
        run_layer: Callable[[int, Tensor, Tensor], Tensor],
        content: Tensor,
        anchors: Tensor,
        box_mlp: nn.Module,
    ) -> tuple[Tensor, Tensor]:
        """From `content` [B, Q, D] and `anchors` [B, Q, 2 or 4] to the layers' outputs
        [L, B, Q, D] and the anchors [L, B, Q, 2 or 4] that they started from.

        `run_layer` takes a layer's index, content and anchors. `box_mlp` is one module for all
        layers, or a `ModuleList` with one for each.
        """
        outputs, layer_anchors = [], [anchors]
        for index in range(len(self.layers)):
            content = run_layer(index, content, anchors)
            outputs.append(content)

            if self.iter_update and index + 1 < len(self.layers):
                mlp = box_mlp[index] if isinstance(box_mlp, nn.ModuleList) else box_mlp
                refined = refine(anchors, mlp, content, self.logit_eps)[..., : self.query_dim]
                anchors = refined.detach()
                layer_anchors.append(refined if self.look_ahead else anchors)
        if not self.iter_update:
            layer_anchors *= len(outputs)
        if layer_anchors[0].shape[2] < anchors.shape[2]:
            # Points grew into boxes. To `refine`, a point is a box whose size has the logit 0.
            layer_anchors[0] = F.pad(layer_anchors[0], (0, 2), value=0.5)
        return self.post_norm(self.stack(outputs)), self.stack(layer_anchors)


class AnchorDecoder(RefiningDecoder):
    """Each layer's positional query is made of its anchor. A subclass adds `run_layer`.

    Args:
        query_scale_type: See `build_query_scale`. With None, nothing is scaled.
        settings: `RefiningDecoder`'s arguments.
    """

    def __init__(self, query_scale_type: str | None = "cond_elewise", **settings: Any) -> None:
        super().__init__(**settings)
        embed_dims = self.embed_dims
        self.query_scale = None
        if query_scale_type is not None:
            self.query_scale = build_query_scale(query_scale_type, embed_dims, len(self.layers))
        # From an anchor's sine embedding to its positional query.
        self.ref_point_head = MLP(self.query_dim // 2 * embed_dims, embed_dims, embed_dims)

    def forward(
        self,
        content: Tensor,
        anchors: Tensor,
        memory: Memory,
        box_mlp: nn.Module,
        attn_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """See `run_layers`. `attn_mask` [Q, Q] is True where a query may not attend to another."""
        run_layer = partial(self.run_layer, memory=memory, attn_mask=attn_mask)
        return self.run_layers(run_layer, content, anchors, box_mlp)

    def scaled(self, query: Tensor, index: int, content: Tensor) -> Tensor:
        """`query` [B, Q, D] times the factor of layer `index`, whose input is `content`."""
        if self.query_scale is None:
            return query
        return query * layer_scale(self.query_scale, index, content)

    @abstractmethod
    def run_layer(
        self, index: int, content: Tensor, anchors: Tensor, memory: Any, attn_mask: Tensor | None
    ) -> Tensor:
        """The output [B, Q, D] of layer `index`. The other arguments are as in `forward`."""


@MODELS.register_module()
class AnchorRefineDecoder(AnchorDecoder):
    """DAB-DETR's decoder. The anchor's centre gives the spatial query, and its size the spread.

    Args:
        with_modulated_hw_attn: Have a `ModulatedHWCrossAttention` fit the anchor's size. Points
            have no size, and are not modulated.
        settings: `AnchorDecoder`'s other arguments.
    """

    layer_type = ConditionalDecoderLayer
    default_attentions = ("ConditionalSelfAttention", "ModulatedHWCrossAttention")

    def __init__(
        self, with_modulated_hw_attn: bool = True, look_ahead: bool = True, **settings: Any
    ) -> None:
        super().__init__(look_ahead=look_ahead, **settings)
        mark_later_layers(self.layers)
        can_modulate = isinstance(self.layers[0].cross_attn, ModulatedHWCrossAttention)
        self.ref_anchor_head = None  # from the content to the paper's w_ref and h_ref
        if with_modulated_hw_attn and can_modulate and self.query_dim == 4:
            self.ref_anchor_head = MLP(self.embed_dims, self.embed_dims, 2)

    def run_layer(
        self, index: int, content: Tensor, anchors: Tensor, memory: Memory, attn_mask: Tensor | None
    ) -> Tensor:
        anchor_embedding = anchor_sine_embedding(anchors, self.embed_dims // 2)
        centre_embedding = anchor_embedding[..., : self.embed_dims]
        spatial_query = self.scaled(centre_embedding, index, content)
        size_ratio = None
        if self.ref_anchor_head is not None:
            reference_size = self.ref_anchor_head(content).sigmoid()
            size_ratio = reference_size / anchors[..., 2:]
            if reference_size.dtype == torch.float16:
                size_ratio = size_ratio.clamp(max=MAX_SIZE_RATIO_IN_FLOAT16)
        query_pos = self.ref_point_head(anchor_embedding)
        return self.layers[index](content, query_pos, memory, spatial_query, size_ratio, attn_mask)


@MODELS.register_module()
class DeformableAnchorDecoder(AnchorDecoder):
    """DAB-Deformable-DETR's decoder. The cross-attention samples points around the anchor.

    Args:
        with_modulated_hw_attn: Has no effect, since the points always spread with the anchor's
            size. It is accepted so that a config can inherit from DAB-DETR's.
        settings: `AnchorDecoder`'s other arguments.
    """

    layer_type = DeformableDecoderLayer
    default_attentions = ("MultiheadAttention", "MultiScaleDeformableAttention")

    def __init__(
        self, with_post_norm: bool = False, with_modulated_hw_attn: bool = True, **settings: Any
    ) -> None:
        super().__init__(with_post_norm=with_post_norm, **settings)

    def run_layer(
        self,
        index: int,
        content: Tensor,
        anchors: Tensor,
        memory: PyramidTokens,
        attn_mask: Tensor | None,
    ) -> Tensor:
        reference_points = memory.on_levels(anchors)
        on_finest_level = reference_points[:, :, 0]
        anchor_embedding = anchor_sine_embedding(on_finest_level, self.embed_dims // 2)
        query_pos = self.scaled(self.ref_point_head(anchor_embedding), index, content)
        return self.layers[index](content, query_pos, memory, reference_points, attn_mask)


@MODELS.register_module()
class DINODecoder(DeformableAnchorDecoder):
    """DINO's decoder, which looks ahead ("look forward twice") and norms every layer's output."""

    def __init__(
        self, look_ahead: bool = True, query_scale_type: str | None = None, **settings: Any
    ) -> None:
        super().__init__(look_ahead=look_ahead, query_scale_type=query_scale_type, **settings)
        self.norm = nn.LayerNorm(self.embed_dims)  # a post norm, by MMDetection's name for it here

    def forward(self, *inputs: Any, **named_inputs: Any) -> tuple[Tensor, Tensor]:
        hidden_states, anchors = super().forward(*inputs, **named_inputs)
        return self.norm(hidden_states), anchors


@MODELS.register_module()
class DeformableDecoder(RefiningDecoder):
    """Deformable DETR's decoder. A positional query stays as it is while its anchor moves."""

    layer_type = DeformableDecoderLayer
    default_attentions = ("MultiheadAttention", "MultiScaleDeformableAttention")

    def __init__(
        self, with_post_norm: bool = False, logit_eps: float = FINE_LOGIT_EPS, **settings: Any
    ) -> None:
        super().__init__(with_post_norm=with_post_norm, logit_eps=logit_eps, **settings)

    def forward(
        self,
        content: Tensor,
        query_pos: Tensor,
        anchors: Tensor,
        memory: PyramidTokens,
        box_mlp: nn.Module,
    ) -> tuple[Tensor, Tensor]:
        """See `run_layers`. `query_pos` is [B, Q, D]."""

        def run_layer(index: int, content: Tensor, anchors: Tensor) -> Tensor:
            return self.layers[index](content, query_pos, memory, memory.on_levels(anchors), None)

        return self.run_layers(run_layer, content, anchors, box_mlp)
