"""The decoder in which each query has an anchor, and its three ways to look at the image."""

from typing import Any

from torch import Tensor, nn

from dab_mm.detection.anchors import refine
from dab_mm.detection.decoder import Decoder, Memory
from dab_mm.errors import InputError
from dab_mm.layers import MLP, ConditionalCrossAttention, ModulatedHWCrossAttention, PyramidTokens
from dab_mm.layers.position import anchor_code
from dab_mm.registry import MODELS

Look = tuple[Tensor, dict[str, Any]]  # the positional query, and the cross-attention's `where`


@MODELS.register_module()
class AnchorRefineDecoder(Decoder):
    """DAB-DETR's decoder: each layer looks where its anchor is, and moves it.

    Args:
        query_dim: 4 for anchor boxes; 2 for points, which are not modulated.
        query_scale_type: What scales the spatial query. From the content: a vector
            (``cond_elewise``) or a number (``cond_scalar``). Or ``fix_elewise``, a learned vector
            for each layer.
        with_modulated_hw_attn: Have a `ModulatedHWCrossAttention` fit the anchor's size.
        iter_update: Move the anchors after each layer.
        look_ahead: Let a layer's box loss also train the move that gave it its anchor.
        settings: `Decoder`'s arguments.
    """

    default_attentions = ("ConditionalSelfAttention", "ModulatedHWCrossAttention")

    def __init__(
        self,
        query_dim: int = 4,
        query_scale_type: str = "cond_elewise",
        with_modulated_hw_attn: bool = True,
        iter_update: bool = True,
        look_ahead: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if query_dim not in (2, 4):
            raise InputError(f"query_dim must be 2 or 4, not {query_dim!r}")
        self.query_dim = query_dim
        self.iter_update, self.look_ahead = iter_update, look_ahead

        attentions = [layer.cross_attn for layer in self.layers]
        for attention in attentions[1:]:
            if isinstance(attention, ConditionalCrossAttention):
                attention.mark_as_later_layer()
        can_modulate = query_dim == 4 and isinstance(attentions[0], ModulatedHWCrossAttention)

        width = self.embed_dims
        self.query_scale = _build_query_scale(query_scale_type, width, len(self.layers))
        self.ref_point_head = MLP(query_dim // 2 * width, width, width)
        self.ref_anchor_head = (
            MLP(width, width, 2) if with_modulated_hw_attn and can_modulate else None
        )

    def forward(
        self,
        content: Tensor,
        anchors: Tensor,
        memory: Memory,
        box_mlp: nn.Module,
        attn_mask: Tensor | None = None,
        query_pos: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From `content` [B, Q, D] and `anchors` [B, Q, query_dim] to the layers' outputs
        [L, B, Q, D] and the anchors [L, B, Q, query_dim] that they started from.

        `box_mlp` is one module for all layers, or a `ModuleList` with one for each. A learned
        `query_pos` takes the place of the one that is made from the anchor.
        """
        outputs, layer_anchors = [], [anchors]
        for index, layer in enumerate(self.layers):
            position, where = self._look(index, content, anchors, memory, query_pos)
            content = layer(content, position, memory, attn_mask, **where)
            outputs.append(content)

            if self.iter_update and index + 1 < len(self.layers):
                mlp = box_mlp[index] if isinstance(box_mlp, nn.ModuleList) else box_mlp
                moved = refine(anchors, mlp, content)[..., : self.query_dim]
                anchors = moved.detach()
                layer_anchors.append(moved if self.look_ahead else anchors)
        if not self.iter_update:
            layer_anchors *= len(outputs)
        return self.post_norm(self.stack(outputs)), self.stack(layer_anchors)

    def _look(
        self, index: int, content: Tensor, anchors: Tensor, memory: Memory, query_pos: Tensor | None
    ) -> Look:
        code = anchor_code(anchors, self.embed_dims // 2)
        where = {"spatial_query": code[..., : self.embed_dims] * self._scale(index, content)}
        if self.ref_anchor_head is not None:
            where["size_ratio"] = self.ref_anchor_head(content).sigmoid() / anchors[..., 2:]
        return self.ref_point_head(code) if query_pos is None else query_pos, where

    def _scale(self, index: int, content: Tensor) -> Tensor | float:
        if isinstance(self.query_scale, nn.Embedding):
            return self.query_scale.weight[index]
        return self.query_scale(content) if index else 1.0


@MODELS.register_module()
class DeformableAnchorDecoder(AnchorRefineDecoder):
    """DAB-Deformable-DETR's: the cross-attention samples points around the anchor."""

    default_attentions = ("MultiheadAttention", "MultiScaleDeformableAttention")

    def __init__(
        self, with_post_norm: bool = False, look_ahead: bool = False, **settings: Any
    ) -> None:
        super().__init__(with_post_norm=with_post_norm, look_ahead=look_ahead, **settings)

    def _look(
        self, index: int, content: Tensor, anchors: Tensor, memory: Memory, query_pos: Tensor | None
    ) -> Look:
        assert isinstance(memory, PyramidTokens)
        reference = memory.on_levels(anchors)
        code = anchor_code(reference[:, :, 0], self.embed_dims // 2)
        where = dict(value=memory.content, reference_points=reference, spatial_shapes=memory.sizes)
        return self.ref_point_head(code) * self._scale(index, content), where


@MODELS.register_module()
class ConditionalDecoder(AnchorRefineDecoder):
    """Conditional DETR's: the anchors are points that stay, and the positional query is learned.

    Here `ref_point_head` goes the other way, from that query to the point. With
    `learned_points`, the detector has a table of them instead.
    """

    default_attentions = ("ConditionalSelfAttention", "ConditionalCrossAttention")

    def __init__(self, learned_points: bool = False, **settings: Any) -> None:
        super().__init__(query_dim=2, iter_update=False, **settings)
        to_point = None if learned_points else MLP(self.embed_dims, self.embed_dims, 2)
        self.register_module("ref_point_head", to_point)


def _build_query_scale(kind: str, width: int, num_layers: int) -> nn.Module:
    match kind:
        case "cond_elewise":
            return MLP(width, width, width)
        case "cond_scalar":
            return MLP(width, width, 1)
        case "fix_elewise":
            return nn.Embedding(num_layers, width)
    raise InputError(
        f"query_scale_type must be cond_elewise, cond_scalar or fix_elewise, not {kind!r}"
    )
