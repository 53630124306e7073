"""All that exists only because of an upstream version. Nothing outside this package checks one."""

import gc
import sys
from contextlib import redirect_stdout
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from dab_mm.compat import find_loader
from dab_mm.compat.mmcv_ext import StandInFinder
from dab_mm.compat.on_import import when_imported
from dab_mm.compat.stock_detectors import refuse_parts_that_do_not_fit
from dab_mm.compat.stock_inference import refuse_weights_that_do_not_fit
from dab_mm.errors import InputError

STACK = ("torch", "mmcv", "mmengine", "mmdet")


def install() -> None:
    """Make mmdet importable on mmcv-lite, ``mmdet::`` bases readable on any setuptools, and its
    detectors and inference functions strict about our parts and our models' weights.
    """
    sys.meta_path.append(StandInFinder())  # last, so that compiled mmcv wins
    if find_spec("mmengine") and not find_spec("pkg_resources"):
        from dab_mm.compat.config_bases import find_bases_with_importlib

        when_imported("mmengine", find_bases_with_importlib)
    for name in find_loader.MODULES:
        when_imported(name, partial(find_loader.replace_find_loader, name))
    when_imported("mmdet.apis", refuse_weights_that_do_not_fit)
    refuse_parts_that_do_not_fit()


@cache
def require_stack() -> None:
    """Import PyTorch and MMDetection, or stop with a hint. Call it before importing either."""
    if missing := [name for name in STACK if not find_spec(name)]:
        raise InputError(
            f"{', '.join(missing)} not installed: only exported .onnx models run without PyTorch "
            "and MMDetection. To train or to open a checkpoint, install dab-mm with its extra, as "
            "in pip install '.[lite]', which needs no compiler"
        )
    was_collecting = gc.isenabled()
    gc.disable()  # or it would spend seconds searching these modules
    try:
        with redirect_stdout(sys.stderr):  # some print as they load
            import_module("mmdet.datasets")
    finally:
        if was_collecting:
            gc.enable()


def require_opencv() -> None:
    """MMDetection and the extras for exported models each bring their own build of it."""
    if not find_spec("cv2"):
        raise InputError(
            "OpenCV is not installed: install dab-mm with an extra, as in pip install '.[onnx]' to "
            "run exported models, or pip install '.[lite]' to get MMDetection too"
        )


def import_trackeval() -> ModuleType:
    """TrackEval would bring NumPy 2 and replace a headless OpenCV, so dab-mm can't require it."""
    if not find_spec("trackeval"):
        beside_stack = "trackeval, or, to stay on NumPy 1, pip install trackeval==1.0.0"
        packages = beside_stack if find_spec("mmcv") else "--no-deps trackeval tabulate"
        raise InputError(f"scoring tracks needs TrackEval: pip install {packages}")
    with redirect_stdout(None):  # it reports data sets that it can't import
        return import_module("trackeval")
