"""The DAB-DETR family of detectors for MMDetection.

Importing the package makes mmdet importable and ``dab_mm.X`` buildable. It does not import torch.
"""

from typing import TYPE_CHECKING, Any

from dab_mm import compat
from dab_mm.errors import InputError

if TYPE_CHECKING:
    from dab_mm.apis.models import load_model

__all__ = ["InputError", "load_model"]
__version__ = "0.1.0"

compat.install()


def __getattr__(name: str) -> Any:
    if name == "load_model":
        compat.require_stack()
        from dab_mm.apis.models import load_model

        return load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
