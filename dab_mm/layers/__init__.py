"""Layers that the models share. Their parameters have MMDetection's names.

Shapes are written with these letters, here and in `detection` and `tracking`:

    B     images in a batch           T     frames of a clip
    S     an image's tokens           Q     an image's queries
    D     channels                    L     decoder layers
    C     classes                     G     true boxes
    H, W  an input's size             h, w  a feature map's size
    N, M  any other count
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
from dab_mm.layers.dinov2 import DINOv2
from dab_mm.layers.encoder import ScaledPositionEncoder, TransformerEncoder
from dab_mm.layers.feedforward import FFN, MLP, Dropout, Linear
from dab_mm.layers.frozen import FrozenBackbones
from dab_mm.layers.level_projections import LevelProjections
from dab_mm.layers.position import SinePositionalEncoding
from dab_mm.layers.preprocessors import DetDataPreprocessor, TrackDataPreprocessor
from dab_mm.layers.pvt import PyramidVisionTransformerV2
from dab_mm.layers.resnet import ResNet
from dab_mm.layers.tokens import ImageTokens, PyramidTokens
from dab_mm.layers.top_down_neck import TopDownNeck

__all__ = [
    "FFN",
    "MLP",
    "ConditionalCrossAttention",
    "ConditionalSelfAttention",
    "DINOv2",
    "DeformableEncoder",
    "DetDataPreprocessor",
    "Dropout",
    "FrozenBackbones",
    "ImageTokens",
    "LevelProjections",
    "Linear",
    "ModulatedDeformConv",
    "ModulatedHWCrossAttention",
    "MultiScaleDeformableAttention",
    "MultiheadAttention",
    "PyramidTokens",
    "PyramidVisionTransformerV2",
    "ResNet",
    "ScaledPositionEncoder",
    "SinePositionalEncoding",
    "TopDownNeck",
    "TrackDataPreprocessor",
    "TransformerEncoder",
]
