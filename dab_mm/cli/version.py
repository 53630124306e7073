"""``dab-mm --version``: what a bug report needs."""

import platform
from argparse import Action, ArgumentParser
from importlib import import_module
from importlib.util import find_spec

import dab_mm

_STACK = ("torch", "torchvision", "numpy", "numba", "mmcv", "mmengine", "mmdet")


class VersionAction(Action):
    def __call__(self, parser: ArgumentParser, *unused: object, **also_unused: object) -> None:
        print(f"dab-mm {dab_mm.__version__}")
        print(f"Python {platform.python_version()}, {platform.platform()}")
        present = [name for name in _STACK if find_spec(name)]
        for name in _STACK:
            print(name, import_module(name).__version__ if name in present else "is not installed")
        if len(present) == len(_STACK):
            from dab_mm.ops.backends import describe_backends

            print(describe_backends())
        parser.exit()
