"""TransCenter v2's tracking branch, in which each track is one query."""

from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.layers import Linear
from dab_mm.layers.encoder import build_norm
from dab_mm.layers.feedforward import build_activation
from dab_mm.layers.tokens import MaskedTokens
from dab_mm.registry import MODELS, PartConfig, build_layer, build_part


@MODELS.register_module()
class TrackDecoderLayer(nn.Module):
    """Self-attention if it has a config, deformable attention and the FFN, each with a norm."""

    def __init__(
        self,
        cross_attn_cfg: PartConfig,
        ffn_cfg: PartConfig,
        self_attn_cfg: PartConfig | None = None,
        norm_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__()
        self.cross_attn = build_part(cross_attn_cfg, type="MultiScaleDeformableAttention")
        embed_dims = self.cross_attn.embed_dims
        self.self_attn = None
        if self_attn_cfg:
            self.self_attn = build_part(self_attn_cfg, type="MultiheadAttention")
            self.self_attn_norm = build_norm(norm_cfg, embed_dims)
        self.ffn = build_part(ffn_cfg, type="FFN")
        self.norms = nn.ModuleList(build_norm(norm_cfg, embed_dims) for _ in range(2))

    def forward(
        self,
        content: Tensor,
        position: Tensor,
        reference: Tensor,
        memory: MaskedTokens,
        query_padding: Tensor | None,
    ) -> Tensor:
        """Update `content` [B, Q, D], given `position` of that shape, `reference` [B, Q, levels, 2]
        and `query_padding` [B, Q].
        """
        if self.self_attn is not None:
            content = self.self_attn(content, content, position, position, query_padding)
            content = self.self_attn_norm(content)
        content = self.cross_attn.read_sparsely(memory, content, position, reference)
        content = self.norms[0](content)
        return self.norms[1](self.ffn(content))


@MODELS.register_module()
class TrackDecoder(nn.Module):
    """Each track's query looks for its object around where it was.

    It reads as many of the finest levels as its deformable attention has `num_levels`.
    """

    def __init__(self, num_layers: int, layer_cfg: PartConfig) -> None:
        super().__init__()
        layers = [build_layer(layer_cfg, TrackDecoderLayer) for _ in range(num_layers)]
        self.layers: Any = nn.ModuleList(layers)
        self.embed_dims = layers[0].cross_attn.embed_dims
        self.num_levels = layers[0].cross_attn.num_levels

    def forward(
        self, queries: Tensor, points: Tensor, memory: MaskedTokens, query_padding: Tensor | None
    ) -> Tensor:
        """From `queries` [B, Q, D] at `points` [B, Q, 2], in shares of the map, to [B, Q, D].

        `query_padding` [B, Q] is True at queries that the others must not see.
        """
        reference = points[:, :, None].expand(-1, -1, self.num_levels, -1)
        content = queries
        for layer in self.layers:
            content = layer(content, queries, reference, memory, query_padding)
        return content


@MODELS.register_module()
class DisplacementHead(nn.Module):
    """An MLP from a decoded query to its displacement.

    Args:
        joined_dims: If given, the MLP reads the track's previous features and the decoded query,
            each narrowed to this width, and the track's position. Lite's reads only the query.
        act_cfg: The MLP's activation, by default ReLU.
    """

    def __init__(
        self,
        embed_dims: int,
        hidden_dims: int = 256,
        joined_dims: int | None = 64,
        act_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__()
        self.joined_dims = joined_dims
        if joined_dims:
            self.previous_proj = Linear(embed_dims, joined_dims)
            self.query_proj = Linear(embed_dims, joined_dims)
        self.hidden = Linear(2 * joined_dims + 2 if joined_dims else embed_dims, hidden_dims)
        self.activation = build_activation(act_cfg)
        self.output = Linear(hidden_dims, 2)

    def forward(self, decoded: Tensor, previous_features: Tensor, points: Tensor) -> Tensor:
        """From two tensors [B, Q, D], and `points` [B, Q, 2] in shares of the map, to [B, Q, 2]."""
        inputs = decoded
        if self.joined_dims:
            narrowed = self.previous_proj(previous_features).relu(), self.query_proj(decoded).relu()
            inputs = torch.cat([*narrowed, points], -1)
        return self.output(self.activation(self.hidden(inputs))).to(points.dtype)
