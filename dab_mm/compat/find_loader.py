"""mmengine and mmcv look for compiled mmcv with `pkgutil.find_loader`, which Python 3.14 lacks.

On an older Python, that function would take our stand-in for compiled mmcv.
"""

import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace

MODULES = ("mmengine.utils.dl_utils.misc", "mmcv.utils.ext_loader")


def replace_find_loader(module_name: str) -> None:
    """In one of `MODULES`, which use `pkgutil` for nothing else."""
    vars(sys.modules[module_name])["pkgutil"] = SimpleNamespace(find_loader=_find_in_mmcv)


def _find_in_mmcv(name: str) -> object | None:
    return PathFinder.find_spec(name, sys.modules["mmcv"].__path__)
