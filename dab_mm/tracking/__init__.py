"""TransCenter and its parts. `dab_mm.layers` defines the shape letters."""

from dab_mm.tracking.decoder import DualDeformableDecoder, LinearQueryNetwork, QueryNetwork
from dab_mm.tracking.fusion import DeformableFusion
from dab_mm.tracking.head import TransCenterHead
from dab_mm.tracking.tracker import TransCenterTracker
from dab_mm.tracking.transcenter import TransCenter

__all__ = [
    "DeformableFusion",
    "DualDeformableDecoder",
    "LinearQueryNetwork",
    "QueryNetwork",
    "TransCenter",
    "TransCenterHead",
    "TransCenterTracker",
]
