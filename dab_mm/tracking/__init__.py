"""TransCenter and its parts. `dab_mm.layers` defines the shape letters."""

from dab_mm.tracking.base import BaseTransCenter
from dab_mm.tracking.decoder import DualDeformableDecoder, LinearQueryNetwork, QueryNetwork
from dab_mm.tracking.fusion import DeformableFusion
from dab_mm.tracking.head import CentreHead, TransCenterHead
from dab_mm.tracking.track_decoder import DisplacementHead, TrackDecoder
from dab_mm.tracking.tracker import TransCenterTracker
from dab_mm.tracking.transcenter import TransCenter
from dab_mm.tracking.transcenter_v2 import TransCenterV2

__all__ = [
    "BaseTransCenter",
    "CentreHead",
    "DeformableFusion",
    "DisplacementHead",
    "DualDeformableDecoder",
    "LinearQueryNetwork",
    "QueryNetwork",
    "TrackDecoder",
    "TransCenter",
    "TransCenterHead",
    "TransCenterTracker",
    "TransCenterV2",
]
