"""``dab-mm --version``: what a bug report needs."""

import platform
from argparse import Action, ArgumentParser
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

import dab_mm

_STACK = ("torch", "torchvision", "numpy", "numba", "mmcv", "mmengine", "mmdet")


def _version(name: str) -> str:
    # Only the CPU's back end imports Numba, which may be turned off or broken.
    return version(name) if name == "numba" else import_module(name).__version__


class VersionAction(Action):
    def __call__(self, parser: ArgumentParser, *unused: object, **also_unused: object) -> None:
        print(f"dab-mm {dab_mm.__version__}")
        print(f"Python {platform.python_version()}, {platform.platform()}")
        present = [name for name in _STACK if find_spec(name)]
        for name in _STACK:
            print(name, _version(name) if name in present else "is not installed")
        if set(_STACK) - set(present) <= {"numba"}:
            from dab_mm.ops.backends import describe_backends

            print(describe_backends())
        parser.exit()
