"""The detectors and their parts. `dab_mm.layers` defines the shape letters."""

from dab_mm.detection.anchor_decoder import (
    AnchorRefineDecoder,
    DeformableAnchorDecoder,
    DeformableDecoder,
    DINODecoder,
)
from dab_mm.detection.anchor_heads import ConditionalDETRHead, DABDETRHead
from dab_mm.detection.branch_heads import DeformableDETRHead, DINOHead
from dab_mm.detection.canvas import CanvasPreprocessor
from dab_mm.detection.conditional_decoder import ConditionalDecoder
from dab_mm.detection.conditional_detr import ConditionalDETR
from dab_mm.detection.dab_deformable_detr import DABDeformableDETR
from dab_mm.detection.dab_detr import DABDETR
from dab_mm.detection.decoder import TransformerDecoder
from dab_mm.detection.deformable_detr import DeformableDETR
from dab_mm.detection.denoising import DenoisingQueries
from dab_mm.detection.detr import DETR
from dab_mm.detection.detr_head import DETRHead
from dab_mm.detection.dino import DINO
from dab_mm.detection.quality_focal_loss import QualityFocalLoss
from dab_mm.detection.swin import SwinTransformer

__all__ = [
    "DABDETR",
    "DETR",
    "DINO",
    "AnchorRefineDecoder",
    "CanvasPreprocessor",
    "ConditionalDETR",
    "ConditionalDETRHead",
    "ConditionalDecoder",
    "DABDETRHead",
    "DABDeformableDETR",
    "DETRHead",
    "DINODecoder",
    "DINOHead",
    "DeformableAnchorDecoder",
    "DeformableDETR",
    "DeformableDETRHead",
    "DeformableDecoder",
    "DenoisingQueries",
    "QualityFocalLoss",
    "SwinTransformer",
    "TransformerDecoder",
]
