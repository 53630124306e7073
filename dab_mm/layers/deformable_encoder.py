"""Deformable DETR's encoder, and its layer, from which TransCenter's decoders are made too."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.layers.deformable_attention import MultiScaleDeformableAttention
from dab_mm.layers.encoder import build_norm
from dab_mm.layers.tokens import PyramidTokens
from dab_mm.ops.cpu.memory import in_parts
from dab_mm.ops.fast_path import fast_dtype
from dab_mm.ops.gather import Sizes
from dab_mm.registry import MODELS, PartConfig, build_part

_NUMBERS_AT_ONCE = 2**21  # so that a layer's intermediate results need no fresh memory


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
        """`values` are from `attention.project`. The last three have a row for each query."""
        update = partial(self._update, values, sizes)
        if torch.is_grad_enabled() or not fast_dtype(content) or not content.numel():
            return update(content, position, reference)
        parts = math.ceil(content.numel() / _NUMBERS_AT_ONCE)
        return in_parts(update, (content, position, reference), parts, axis=1)

    def _update(
        self, values: Tensor, sizes: Sizes, content: Tensor, position: Tensor, reference: Tensor
    ) -> Tensor:
        content = self.attention.read(values, sizes, content, position, reference)
        return self.norms[1](self.ffn(self.norms[0](content)))


@MODELS.register_module()
class DeformableEncoder(nn.Module):
    """Each token attends to points around its own centre."""

    def __init__(self, num_layers: int, layer_cfg: PartConfig) -> None:
        super().__init__()
        layers = [DeformableLayer(**layer_cfg) for _ in range(num_layers)]
        self.layers: Any = nn.ModuleList(layers)
        self.embed_dims = layers[0].attention.embed_dims
        self.num_levels = layers[0].attention.num_levels

    def forward(self, tokens: PyramidTokens) -> PyramidTokens:
        content, centres = tokens.content, tokens.centres()
        for layer in self.layers:
            values = layer.attention.project(content, tokens.padding)
            content = layer(values, tokens.sizes, content, tokens.position, centres)
        return tokens._replace(content=content)
