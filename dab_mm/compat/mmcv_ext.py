"""Offers a stand-in for ``mmcv._ext``, without which mmdet can't be imported on mmcv-lite."""

from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

_STAND_IN = Path(__file__).parents[1] / "ops" / "mmcv_stand_in.py"


class StandInFinder(MetaPathFinder):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "mmcv._ext":
            return None
        return spec_from_file_location(name, _STAND_IN)


def has_cuda_operators() -> bool:
    """Whether mmcv was compiled for CUDA."""
    # Not `getattr`: our stand-in answers to any name. A build for the CPU knows no CUDA version.
    cuda_version = vars(import_module("mmcv._ext")).get("get_compiling_cuda_version")
    return cuda_version is not None and cuda_version() != "not available"
