"""Offers a stand-in for ``mmcv._ext``, without which mmdet can't be imported on mmcv-lite."""

from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path


class StandInFinder(MetaPathFinder):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "mmcv._ext":
            return None
        return spec_from_file_location(name, Path(__file__).with_name("mmcv_operators.py"))
