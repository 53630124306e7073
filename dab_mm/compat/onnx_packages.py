"""The packages of the ``export`` extra, which dab-mm doesn't require."""

from importlib.util import find_spec

from dab_mm.compat.telemetry import switch_off_telemetry
from dab_mm.errors import InputError


def require_export_packages() -> None:
    """Call it before importing any of them."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("exporting needs more packages: pip install onnx onnxruntime onnxscript")
    switch_off_telemetry()  # the exporter may import ONNX Runtime
