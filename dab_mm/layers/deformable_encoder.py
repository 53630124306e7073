"""Deformable DETR's encoder, and its layer, from which TransCenter's decoders are made too."""

from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.layers.deformable_attention import MultiScaleDeformableAttention
from dab_mm.layers.encoder import build_norm
from dab_mm.layers.tokens import PyramidTokens
from dab_mm.ops.gather import Sizes
from dab_mm.registry import MODELS, PartConfig, build_layer, build_part


@MODELS.register_module()
class DeformableLayer(nn.Module):
    """Deformable attention, then the FFN, each followed by a norm.

    The attention is the one keyword left over: `self_attn_cfg`, say, makes the module `self_attn`.
    """

    def __init__(
        self, ffn_cfg: PartConfig, norm_cfg: PartConfig | None = None, **attention_cfg: PartConfig
    ) -> None:
        super().__init__()
        ((name, config),) = attention_cfg.items()
        self._attention_name = name.removesuffix("_cfg")
        attention = build_part(config, type="MultiScaleDeformableAttention")
        self.add_module(self._attention_name, attention)
        self.ffn = build_part(ffn_cfg, type="FFN")
        self.norms = nn.ModuleList(build_norm(norm_cfg, attention.embed_dims) for _ in range(2))

    @property
    def attention(self) -> MultiScaleDeformableAttention:
        return getattr(self, self._attention_name)

    def forward(
        self, values: Tensor, sizes: Sizes, content: Tensor, position: Tensor, reference: Tensor
    ) -> Tensor:
        """Update the queries' `content` [B, Q, D] from `values` [B, S, heads, C].

        `values` are from `attention.project`. `position` is [B, Q, D], and `reference`
        [B, Q, levels, 2 or 4].
        """
        content = self.attention.read(values, sizes, content, position, reference)
        content = self.norms[0](content)
        return self.norms[1](self.ffn(content))


@MODELS.register_module()
class DeformableEncoder(nn.Module):
    """Each token attends to points around its own centre.

    Args:
        first_level: The tokens of finer levels are attended to, but not updated. The finest level
            has three quarters of all tokens.
    """

    def __init__(self, num_layers: int, layer_cfg: PartConfig, first_level: int = 0) -> None:
        super().__init__()
        self.first_level = first_level
        layers = [build_layer(layer_cfg, DeformableLayer) for _ in range(num_layers)]
        self.layers: Any = nn.ModuleList(layers)
        self.embed_dims = layers[0].attention.embed_dims
        self.num_levels = layers[0].attention.num_levels

    def forward(self, tokens: PyramidTokens) -> PyramidTokens:
        first = sum(height * width for height, width in tokens.sizes[: self.first_level])
        position, centres = tokens.position[:, first:], tokens.centres()[:, first:]
        content = tokens.content
        for layer in self.layers:
            values = layer.attention.project(content, tokens.padding)
            updated = layer(values, tokens.sizes, content[:, first:], position, centres)
            content = torch.cat([content[:, :first], updated], 1) if self.first_level else updated
        return tokens._replace(content=content)
