"""Layers that the models share. Their parameters have MMDetection's names.

Shapes, here and in the models: B images, S image tokens, Q queries, D channels, L decoder layers,
C classes, G true boxes, H and W a map's height and width.
"""

from dab_mm.layers.attention import MultiheadAttention
from dab_mm.layers.conditional_attention import (
    ConditionalCrossAttention,
    ConditionalSelfAttention,
    ModulatedHWCrossAttention,
)
from dab_mm.layers.deformable_attention import MultiScaleDeformableAttention
from dab_mm.layers.deformable_conv import ModulatedDeformConv
from dab_mm.layers.deformable_encoder import DeformableEncoder
from dab_mm.layers.encoder import ScaledPositionEncoder, TransformerEncoder
from dab_mm.layers.feedforward import FFN, MLP, Dropout, Linear
from dab_mm.layers.position import SinePositionalEncoding
from dab_mm.layers.resnet import ResNet
from dab_mm.layers.tokens import ImageTokens, PyramidTokens

__all__ = [
    "FFN",
    "MLP",
    "ConditionalCrossAttention",
    "ConditionalSelfAttention",
    "DeformableEncoder",
    "Dropout",
    "ImageTokens",
    "Linear",
    "ModulatedDeformConv",
    "ModulatedHWCrossAttention",
    "MultiScaleDeformableAttention",
    "MultiheadAttention",
    "PyramidTokens",
    "ResNet",
    "ScaledPositionEncoder",
    "SinePositionalEncoding",
    "TransformerEncoder",
]
