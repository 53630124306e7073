"""MMDetection's PVTv2 (Wang et al., arXiv 2106.13797), with its authors' norms, on our operators.

Stock code copies each map between two layouts several times a block. Here it stays [B, h, w, D].
"""

from collections.abc import Iterator
from typing import Any

import torch
from mmdet.models.backbones import pvt
from mmengine.model import BaseModule
from torch import Tensor, nn

from dab_mm.ops.attention import attend
from dab_mm.ops.convolution import hidden_conv
from dab_mm.ops.linear import linear
from dab_mm.registry import MODELS

EMBEDDING_EPS = 1e-5  # of each norm that follows a strided convolution


@MODELS.register_module()
class PyramidVisionTransformerV2(pvt.PyramidVisionTransformerV2):
    """Takes all of `mmdet.PyramidVisionTransformerV2`'s settings, and its weights.

    As in its authors' code and timm's, the norms after the strided convolutions have an ε of 1e-5,
    where MMDetection's have 1e-6.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for patch_embed, blocks, _ in self.layers:
            patch_embed.norm.eps = EMBEDDING_EPS
            for block in blocks:
                width = block.ffn.feedforward_channels  # mmcv's subclass would not be fused
                block.ffn.layers[1] = nn.Conv2d(width, width, 3, padding=1, groups=width)
                if block.attn.sr_ratio > 1:
                    block.attn.norm.eps = EMBEDDING_EPS

    def init_weights(self) -> None:
        if self.init_cfg is None:
            super().init_weights()
        else:  # stock code would carry on with a file that doesn't fit
            self.init_cfg: Any = {**self.init_cfg, "type": "dab_mm.PretrainedBackbone"}
            BaseModule.init_weights(self)

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(self._output_maps(x))

    def finest_map(self, x: Tensor) -> Tensor:
        """The first of the maps that `forward` returns, without running the later stages."""
        return next(self._output_maps(x))

    def _output_maps(self, images: Tensor) -> Iterator[Tensor]:
        cells = images.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1)
        for index, (patch_embed, blocks, norm) in enumerate(self.layers):
            cells = patch_embed.norm(_convolve(cells, patch_embed.projection))
            for block in blocks:
                cells = cells + _attend(block.attn, block.norm1(cells))
                cells = cells + _mix(block.ffn, block.norm2(cells))
            cells = norm(cells)
            if index in self.out_indices:
                yield cells.permute(0, 3, 1, 2)


def _attend(attention: Any, cells: Tensor) -> Tensor:
    """From every cell to those of the map reduced by `sr_ratio`."""
    reduced = cells
    if attention.sr_ratio > 1:
        reduced = attention.norm(_convolve(cells, attention.sr))
    layer = attention.attn
    weights = layer.in_proj_weight.chunk(3)
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    projected = map(linear, (cells, reduced, reduced), weights, biases)
    query, key, value = (x.flatten(1, 2).unflatten(2, (layer.num_heads, -1)) for x in projected)
    attended = attend(query, key, value, None, layer.dropout if layer.training else 0.0)
    output = linear(attended, layer.out_proj.weight, layer.out_proj.bias)
    return attention.dropout_layer(attention.proj_drop(output)).reshape(cells.shape)


def _mix(ffn: Any, cells: Tensor) -> Tensor:
    """The feed-forward network, which has a depthwise convolution before its activation."""
    expansion, depthwise, activation, dropout, reduction, _ = ffn.layers
    hidden = linear(cells, expansion.weight.flatten(1), expansion.bias)
    hidden = hidden_conv(hidden.permute(0, 3, 1, 2), depthwise, activation).permute(0, 2, 3, 1)
    output = linear(dropout(hidden), reduction.weight.flatten(1), reduction.bias)
    return ffn.dropout_layer(dropout(output))


def _convolve(cells: Tensor, conv: nn.Conv2d) -> Tensor:
    return conv(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
