"""The detectors and their parts. `dab_mm.layers` defines the shape letters."""

from dab_mm.detection.dab_detr import DABDETR
from dab_mm.detection.decoder import AnchorRefineDecoder, TransformerDecoder
from dab_mm.detection.detr import DETR
from dab_mm.detection.heads import DABDETRHead, DETRHead

__all__ = [
    "DABDETR",
    "DETR",
    "AnchorRefineDecoder",
    "DABDETRHead",
    "DETRHead",
    "TransformerDecoder",
]
