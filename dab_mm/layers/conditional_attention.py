"""The attentions of Conditional DETR and DAB-DETR, which project content and position apart."""

from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.layers.attention import Attention
from dab_mm.layers.feedforward import Linear
from dab_mm.registry import MODELS


class ConditionalAttention(Attention):
    """The projections that both kinds have. MMDetection's `cross_attn` flag has no effect."""

    def __init__(
        self, embed_dims: int, num_heads: int, cross_attn: bool | None = None, **options: Any
    ) -> None:
        super().__init__(embed_dims, num_heads, **options)
        self.qcontent_proj = Linear(embed_dims, embed_dims)
        self.qpos_proj = Linear(embed_dims, embed_dims)
        self.kcontent_proj = Linear(embed_dims, embed_dims)
        self.kpos_proj = Linear(embed_dims, embed_dims)
        self.v_proj = Linear(embed_dims, embed_dims)
        self.out_proj = Linear(embed_dims, embed_dims)
        nn.init.zeros_(self.out_proj.bias)


@MODELS.register_module()
class ConditionalSelfAttention(ConditionalAttention):
    """Attention among the queries, on the sum of projected content and projected position."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        query_pos: Tensor,
        key_pos: Tensor,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """Update `query`. All are [B, Q, D] except `attn_mask` [Q, Q], True at masked pairs."""
        queries = self.qcontent_proj(query) + self.qpos_proj(query_pos)
        keys = self.kcontent_proj(key) + self.kpos_proj(key_pos)
        attended = self.attend(queries, keys, self.v_proj(key), None, attn_mask)
        return query + self.proj_drop(self.out_proj(attended))


@MODELS.register_module()
class ConditionalCrossAttention(ConditionalAttention):
    """Attention to the image whose score is a content term plus a position term.

    The first decoder layer has no content yet, so there the positional query is added to the
    content too. `keep_query_pos` does that in every layer. `add_position` is the paper's ablation,
    which sums content and position instead of joining them.
    """

    def __init__(
        self,
        embed_dims: int,
        num_heads: int,
        keep_query_pos: bool = False,
        add_position: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(embed_dims, num_heads, **options)
        self.qpos_sine_proj = Linear(embed_dims, embed_dims)
        self.keep_query_pos, self.add_position = keep_query_pos, add_position

    def mark_as_later_layer(self) -> None:
        """The decoder calls this in every layer but its first."""
        if not self.keep_query_pos:
            self.register_module("qpos_proj", None)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        query_pos: Tensor,
        key_pos: Tensor,
        key_padding_mask: Tensor | None,
        spatial_query: Tensor,
    ) -> Tensor:
        """Update `query` [B, Q, D] from the image's tokens, `key` [B, S, D].

        `query_pos` and `spatial_query` are [B, Q, D], `key_pos` is [B or 1, S, D], and
        `key_padding_mask` [B, S] is True at padding.
        """
        query_content = self.qcontent_proj(query)
        query_position = self.qpos_sine_proj(spatial_query)
        key_content = self.kcontent_proj(key)
        key_position = self.kpos_proj(key_pos)
        if self.qpos_proj is not None:
            query_content = query_content + self.qpos_proj(query_pos)
            key_content = key_content + key_position
        queries = self._combine(query_content, query_position)
        keys = self._combine(key_content, key_position.expand_as(key_content))
        attended = self.attend(queries, keys, self.v_proj(key), key_padding_mask)
        return query + self.proj_drop(self.out_proj(attended))

    def _combine(self, content: Tensor, position: Tensor) -> Tensor:
        """Give each head its content channels followed by its position channels."""
        if self.add_position:
            return content + position
        heads = torch.cat([self.split_heads(content), self.split_heads(position)], -1)
        return heads.flatten(-2)


@MODELS.register_module()
class ModulatedHWCrossAttention(ConditionalCrossAttention):
    """Conditional cross-attention that spreads to fit the anchor box: a soft ROI pooling.

    `size_ratio` [B, Q, 2] is (w_ref / w, h_ref / h). It scales the x and the y half of the
    spatial query, so that along a long side the position term is flat, and along a short one sharp.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        query_pos: Tensor,
        key_pos: Tensor,
        key_padding_mask: Tensor | None,
        spatial_query: Tensor,
        size_ratio: Tensor | None = None,
    ) -> Tensor:
        if size_ratio is not None:
            y_half, x_half = spatial_query.chunk(2, -1)
            width_ratio, height_ratio = size_ratio.chunk(2, -1)
            spatial_query = torch.cat([y_half * height_ratio, x_half * width_ratio], -1)
        return super().forward(query, key, query_pos, key_pos, key_padding_mask, spatial_query)
