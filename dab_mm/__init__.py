"""The DAB-DETR family of detectors and the TransCenter tracker, for MMDetection.

Importing the package makes mmdet importable and ``dab_mm.X`` buildable. It does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dab_mm import compat
from dab_mm.errors import InputError

if TYPE_CHECKING:
    from dab_mm.apis.detector import Detector
    from dab_mm.apis.memory import empty_cache
    from dab_mm.apis.models import load_model
    from dab_mm.apis.results import Detections, Tracks
    from dab_mm.apis.tracker import Tracker
    from dab_mm.commands.evaluate import evaluate
    from dab_mm.commands.training import train

__all__ = [
    "Detections",
    "Detector",
    "InputError",
    "Tracker",
    "Tracks",
    "empty_cache",
    "evaluate",
    "load_model",
    "train",
]
__version__ = "0.1.0"

_LAZY_NAMES = {
    "empty_cache": "apis.memory",
    "evaluate": "commands.evaluate",
    "load_model": "apis.models",
    "train": "commands.training",
    "Detections": "apis.results",
    "Detector": "apis.detector",
    "Tracker": "apis.tracker",
    "Tracks": "apis.results",
}
_NEED_THE_STACK = ("empty_cache", "load_model", "train")

compat.install()


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        if name in _NEED_THE_STACK:
            compat.require_stack()
        compat.require_opencv()
        return getattr(import_module(f"dab_mm.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
