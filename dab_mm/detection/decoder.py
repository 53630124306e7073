"""What the decoders share, and DETR's. Each returns every layer's output."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dab_mm.layers import ImageTokens, PyramidTokens
from dab_mm.layers.encoder import build_norm
from dab_mm.registry import MODELS, PartConfig, build_part

Memory = ImageTokens | PyramidTokens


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
        self,
        content: Tensor,
        query_pos: Tensor,
        memory: Memory,
        attn_mask: Tensor | None = None,
        **where: Any,
    ) -> Tensor:
        """`where` is what this kind of cross-attention takes besides, to know where to look.
        `attn_mask` [Q, Q] is True where one query may not see another.
        """
        content = self.self_attn(
            query=content, key=content, query_pos=query_pos, key_pos=query_pos, attn_mask=attn_mask
        )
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
    """The layers and, `with_post_norm`, one norm for all their outputs.

    Without `return_intermediate`, L is 1: the last layer.
    """

    default_attentions: ClassVar[tuple[str, str]]

    def __init__(
        self,
        num_layers: int,
        layer_cfg: PartConfig,
        post_norm_cfg: PartConfig | None = None,
        with_post_norm: bool = True,
        return_intermediate: bool = True,
    ) -> None:
        super().__init__()
        layers = [DecoderLayer(self.default_attentions, **layer_cfg) for _ in range(num_layers)]
        self.layers = nn.ModuleList(layers)
        self.embed_dims = layers[0].embed_dims
        self.post_norm = (
            build_norm(post_norm_cfg, self.embed_dims) if with_post_norm else nn.Identity()
        )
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
