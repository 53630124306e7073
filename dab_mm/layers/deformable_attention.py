"""Deformable DETR's attention (Zhu et al., arXiv 2010.04159)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.layers.attention import Attention
from dab_mm.layers.feedforward import Linear
from dab_mm.layers.tokens import MaskedTokens
from dab_mm.ops.deformable import multi_scale_deformable_attn
from dab_mm.ops.gather import Sizes, as_sizes, widths_and_heights
from dab_mm.registry import MODELS


@MODELS.register_module()
class MultiScaleDeformableAttention(Attention):
    """mmcv's, batch first: each head reads a few points of each level, near a reference."""

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        dropout: float = 0.1,
        batch_first: bool = True,
    ) -> None:
        super().__init__(embed_dims, num_heads, proj_drop=dropout, batch_first=batch_first)
        self.num_levels, self.num_points = num_levels, num_points
        self.sampling_offsets = Linear(embed_dims, num_heads * num_levels * num_points * 2)
        self.attention_weights = Linear(embed_dims, num_heads * num_levels * num_points)
        self.value_proj = Linear(embed_dims, embed_dims)
        self.output_proj = Linear(embed_dims, embed_dims)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head starts by looking in a direction of its own, 1, 2, 3... cells away."""
        for parameter in self.parameters():
            parameter.zero_()
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)
        angles = torch.arange(self.num_heads) * (2 * math.pi / self.num_heads)
        directions = torch.stack([angles.cos(), angles.sin()], -1)
        directions /= directions.abs().amax(-1, keepdim=True)
        offsets = directions[:, None, None] * torch.arange(1, self.num_points + 1)[:, None]
        self.sampling_offsets.bias.copy_(offsets.expand(-1, self.num_levels, -1, -1).flatten())

    def forward(
        self,
        query: Tensor,
        *,
        reference_points: Tensor,
        spatial_shapes: Sizes | Tensor,
        value: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        """From `query` [B, Q, D] to the same, reading `value` [B, S, D], by default `query`.

        `reference_points` are [B, Q, levels, 2 or 4], `spatial_shapes` [levels, 2], `query_pos`
        [B, Q, D] and `key_padding_mask` [B, S].
        """
        values = self.project(query if value is None else value, key_padding_mask)
        return self.read(values, as_sizes(spatial_shapes), query, query_pos, reference_points)

    def project(self, memory: Tensor, padding: Tensor | None) -> Tensor:
        """The values [B, S, heads, C], which any number of queries can then `read`."""
        values = self.value_proj(memory)
        if padding is not None:
            values = values * ~padding[..., None]
        return self.split_heads(values)

    def read(
        self,
        values: Tensor,
        sizes: Sizes,
        query: Tensor,
        query_pos: Tensor | None,
        reference: Tensor,
    ) -> Tensor:
        """`reference` [B, Q, levels, 2 or 4] is each query's point or box on every level."""
        positioned = query if query_pos is None else query + query_pos
        points, weights = self.locate(positioned, reference, sizes)
        attended = multi_scale_deformable_attn(values, sizes, points, weights)
        return query + self.proj_drop(self.output_proj(attended))

    def read_sparsely(
        self, memory: MaskedTokens, query: Tensor, query_pos: Tensor, reference: Tensor
    ) -> Tensor:
        """The same as `project` and `read`, but far cheaper where the queries are few.

        Projection and sampling are both linear, so each head samples first and projects its sum.
        """
        points, weights = self.locate(query + query_pos, reference, memory.sizes)
        # Each head of each query is a query of its own, with one head of all the channels.
        samples = points.flatten(1, 2)[:, :, None], weights.flatten(1, 2)[:, :, None]
        sums, coverage = (
            multi_scale_deformable_attn(x[:, :, None], memory.sizes, *samples)
            for x in (memory.content, memory.valid)
        )
        by_head = weights.shape[1:3]
        weight = self.value_proj.weight.unflatten(0, (self.num_heads, -1))
        bias = self.split_heads(self.value_proj.bias)
        attended = torch.einsum("bqhd,hcd->bqhc", sums.unflatten(1, by_head), weight)
        attended = attended + coverage.unflatten(1, by_head) * bias
        return query + self.proj_drop(self.output_proj(attended.flatten(2)))

    def locate(self, query: Tensor, reference: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
        """Where the queries sample, [B, Q, heads, levels, points, 2], and each sample's weight."""
        weights = self.split_heads(self.attention_weights(query)).softmax(-1, reference.dtype)
        offsets = self.split_heads(self.sampling_offsets(query))
        if reference.shape[-1] == 2:
            step = 1 / widths_and_heights(sizes, reference)
        else:
            step = reference[..., 2:] / (2 * self.num_points)
        centres = self._per_sample(reference[..., :2])
        points = torch.addcmul(centres, offsets, self._per_sample(step))
        samples = (self.num_levels, self.num_points)
        return points.unflatten(-1, (*samples, 2)), weights.unflatten(-1, samples)

    def _per_sample(self, pairs: Tensor) -> Tensor:
        """[..., levels, 2] to [..., 1, levels * points * 2]: short rows would broadcast slowly."""
        return torch.cat([pairs] * self.num_points, -1).flatten(-2)[..., None, :]
