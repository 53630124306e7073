"""``dab-mm --version``: what a bug report needs."""

import platform
from argparse import Action, ArgumentParser
from importlib import import_module
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec

import dab_mm
from dab_mm.compat import STACK

_IMPORTED = ("torch", "torchvision", "numpy", "mmcv", "mmengine", "mmdet")
# Numba may be turned off or broken, and a runtime is imported only to run a model.
_NOT_IMPORTED = ("numba", "openvino", "onnxruntime")


class VersionAction(Action):
    def __call__(self, parser: ArgumentParser, *unused: object, **also_unused: object) -> None:
        print(f"dab-mm {dab_mm.__version__}")
        print(f"Python {platform.python_version()}, {platform.platform()}")
        for name in _IMPORTED:
            print(name, import_module(name).__version__ if find_spec(name) else "is not installed")
        packages = packages_distributions()
        for name in _NOT_IMPORTED:
            print(name, version(packages[name][0]) if name in packages else "is not installed")
        if all(map(find_spec, STACK)):
            from dab_mm.ops.backends import describe_backends

            print(describe_backends())
        parser.exit()
