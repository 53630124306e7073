"""The decoders. Each returns every layer's output after one shared norm."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dab_mm.detection.anchors import refine
from dab_mm.errors import InputError
from dab_mm.layers import MLP, ConditionalCrossAttention, ImageTokens, ModulatedHWCrossAttention
from dab_mm.layers.encoder import build_norm
from dab_mm.layers.position import anchor_code
from dab_mm.registry import MODELS, PartConfig, build_part


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention and the FFN, each followed by a norm."""

    def __init__(
        self,
        attention_types: tuple[str, str],
        self_attn_cfg: PartConfig,
        cross_attn_cfg: PartConfig,
        ffn_cfg: PartConfig,
        norm_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__()
        self.self_attn = build_part(self_attn_cfg, type=attention_types[0], batch_first=True)
        self.cross_attn = build_part(cross_attn_cfg, type=attention_types[1], batch_first=True)
        self.ffn = build_part(ffn_cfg, type="FFN")
        self.embed_dims: int = self.self_attn.embed_dims
        self.norms = nn.ModuleList(build_norm(norm_cfg, self.embed_dims) for _ in range(3))

    def forward(
        self, content: Tensor, query_pos: Tensor, memory: ImageTokens, **where: Tensor
    ) -> Tensor:
        """`where` is what this kind of cross-attention takes besides, to know where to look."""
        content = self.self_attn(query=content, key=content, query_pos=query_pos, key_pos=query_pos)
        content = self.cross_attn(
            query=self.norms[0](content),
            key=memory.content,
            query_pos=query_pos,
            key_pos=memory.position,
            key_padding_mask=memory.padding,
            **where,
        )
        return self.norms[2](self.ffn(self.norms[1](content)))


class Decoder(nn.Module):
    """The layers and the shared norm. Without `return_intermediate`, L is 1: the last layer."""

    default_attentions: ClassVar[tuple[str, str]]

    def __init__(
        self,
        num_layers: int,
        layer_cfg: PartConfig,
        post_norm_cfg: PartConfig | None = None,
        return_intermediate: bool = True,
    ) -> None:
        super().__init__()
        layers = [DecoderLayer(self.default_attentions, **layer_cfg) for _ in range(num_layers)]
        self.layers = nn.ModuleList(layers)
        self.embed_dims = layers[0].embed_dims
        self.post_norm = build_norm(post_norm_cfg, self.embed_dims)
        self.return_intermediate = return_intermediate

    def stack(self, per_layer: list[Tensor]) -> Tensor:
        return torch.stack(per_layer if self.return_intermediate else per_layer[-1:])


@MODELS.register_module()
class TransformerDecoder(Decoder):
    """DETR's decoder."""

    default_attentions = ("MultiheadAttention", "MultiheadAttention")

    def forward(self, content: Tensor, query_pos: Tensor, memory: ImageTokens) -> Tensor:
        """From `content` and `query_pos` [B, Q, D] to the layers' outputs [L, B, Q, D]."""
        outputs = []
        for layer in self.layers:
            content = layer(content, query_pos, memory)
            outputs.append(content)
        return self.post_norm(self.stack(outputs))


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
        settings: `Decoder`'s arguments.
    """

    default_attentions = ("ConditionalSelfAttention", "ModulatedHWCrossAttention")

    def __init__(
        self,
        query_dim: int = 4,
        query_scale_type: str = "cond_elewise",
        with_modulated_hw_attn: bool = True,
        iter_update: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if query_dim not in (2, 4):
            raise InputError(f"query_dim must be 2 or 4, not {query_dim!r}")
        self.query_dim = query_dim
        self.iter_update = iter_update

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
        self, content: Tensor, anchors: Tensor, memory: ImageTokens, box_mlp: nn.Module
    ) -> tuple[Tensor, Tensor]:
        """From `content` [B, Q, D] and `anchors` [B, Q, query_dim] to the layers' outputs
        [L, B, Q, D] and the anchors [L, B, Q, query_dim] that they started from.

        `box_mlp` is one module for all layers, or a `ModuleList` with one for each.
        """
        outputs, layer_anchors = [], [anchors]
        for index, layer in enumerate(self.layers):
            code = anchor_code(anchors, self.embed_dims // 2)
            query_pos = self.ref_point_head(code)
            where = {"spatial_query": code[..., : self.embed_dims] * self._scale(index, content)}
            if self.ref_anchor_head is not None:
                where["size_ratio"] = self.ref_anchor_head(content).sigmoid() / anchors[..., 2:]
            content = layer(content, query_pos, memory, **where)
            outputs.append(content)

            if self.iter_update and index + 1 < len(self.layers):
                mlp = box_mlp[index] if isinstance(box_mlp, nn.ModuleList) else box_mlp
                layer_anchors.append(refine(anchors, mlp, content)[..., : self.query_dim])
                anchors = layer_anchors[-1].detach()
        if not self.iter_update:
            layer_anchors *= len(outputs)
        return self.post_norm(self.stack(outputs)), self.stack(layer_anchors)

    def _scale(self, index: int, content: Tensor) -> Tensor | float:
        if isinstance(self.query_scale, nn.Embedding):
            return self.query_scale.weight[index]
        return self.query_scale(content) if index else 1.0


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
