"""Decoder layers. They differ in what tells the cross-attention where to attend."""

from functools import partial

from torch import Tensor, nn

from dab_mm.layers import PyramidTokens
from dab_mm.layers.encoder import build_norm
from dab_mm.layers.tokens import Memory
from dab_mm.registry import MODELS, PartConfig, build_part


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention and the FFN, each with its residual and then a norm.

    A subclass's `forward` updates the queries' `content` [B, Q, D]. `query_pos` is [B, Q, D] too,
    and `attn_mask` [Q, Q] is True where one query may not attend to another.

    Args:
        default_attentions: The types of the two attentions, if their configs name none.
    """

    def __init__(
        self,
        default_attentions: tuple[str, str],
        self_attn_cfg: PartConfig,
        cross_attn_cfg: PartConfig,
        ffn_cfg: PartConfig,
        norm_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__()
        self_attn_type, cross_attn_type = default_attentions
        self.self_attn = build_part(self_attn_cfg, type=self_attn_type, batch_first=True)
        self.cross_attn = build_part(cross_attn_cfg, type=cross_attn_type, batch_first=True)
        self.ffn = build_part(ffn_cfg, type="FFN")
        self.embed_dims: int = self.self_attn.embed_dims
        self.norms = nn.ModuleList(build_norm(norm_cfg, self.embed_dims) for _ in range(3))

    def self_attend(self, content: Tensor, query_pos: Tensor, attn_mask: Tensor | None) -> Tensor:
        return self.self_attn(
            query=content, key=content, query_pos=query_pos, key_pos=query_pos, attn_mask=attn_mask
        )


@MODELS.register_module()
class DETRDecoderLayer(DecoderLayer):
    """The positional query alone says where to attend."""

    def forward(self, content: Tensor, query_pos: Tensor, memory: Memory) -> Tensor:
        content = self.norms[0](self.self_attend(content, query_pos, None))
        content = self.cross_attn(
            query=content,
            key=memory.content,
            query_pos=query_pos,
            key_pos=memory.position,
            key_padding_mask=memory.padding,
        )
        content = self.norms[1](content)
        return self.norms[2](self.ffn(content))


@MODELS.register_module()
class ConditionalDecoderLayer(DecoderLayer):
    """A `spatial_query` [B, Q, D] is compared with the tokens' positional encodings.

    `size_ratio` [B, Q, 2] is for a `ModulatedHWCrossAttention`.
    """

    def forward(
        self,
        content: Tensor,
        query_pos: Tensor,
        memory: Memory,
        spatial_query: Tensor,
        size_ratio: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        cross_attn = self.cross_attn
        if size_ratio is not None:
            cross_attn = partial(cross_attn, size_ratio=size_ratio)

        content = self.norms[0](self.self_attend(content, query_pos, attn_mask))
        content = cross_attn(
            query=content,
            key=memory.content,
            query_pos=query_pos,
            key_pos=memory.position,
            key_padding_mask=memory.padding,
            spatial_query=spatial_query,
        )
        content = self.norms[1](content)
        return self.norms[2](self.ffn(content))


@MODELS.register_module()
class DeformableDecoderLayer(DecoderLayer):
    """Each query samples a few points around its `reference_points` [B, Q, levels, 2 or 4]."""

    def forward(
        self,
        content: Tensor,
        query_pos: Tensor,
        memory: PyramidTokens,
        reference_points: Tensor,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        content = self.norms[0](self.self_attend(content, query_pos, attn_mask))
        content = self.cross_attn(
            query=content,
            value=memory.content,
            query_pos=query_pos,
            key_padding_mask=memory.padding,
            reference_points=reference_points,
            spatial_shapes=memory.sizes,
        )
        content = self.norms[1](content)
        return self.norms[2](self.ffn(content))
