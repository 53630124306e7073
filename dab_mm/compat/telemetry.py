"""Importing ONNX Runtime and OpenVINO, which by default store an id and report to their makers."""

import os
import sys
from importlib import import_module
from typing import Any


def switch_off_telemetry() -> None:
    """For the rest of the process, because these packages import some of their parts later."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # This makes importing it fail, and OpenVINO and NNCF then use stubs of their own.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def import_without_telemetry(name: str) -> Any:
    """The module `name`, such as ``onnxruntime`` or ``openvino``."""
    switch_off_telemetry()
    return import_module(name)
