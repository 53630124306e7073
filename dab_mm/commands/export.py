"""``dab-mm export``: writing a model as ONNX, and checking the file against PyTorch."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dab_mm.apis.export import graph_of
from dab_mm.apis.models import load_model
from dab_mm.compat.onnx_export import export_onnx
from dab_mm.data.config_parts import datasets_of, dicts_in
from dab_mm.detection.detector import TransformerDetector
from dab_mm.errors import InputError
from dab_mm.outputs import Outputs
from dab_mm.tracking import TransCenter

TRACED_SHAPE, CHECKED_SHAPE = (2, 352, 416), (3, 264, 328)  # batch, height, width
TOLERANCE = 1e-3  # of an output's largest value


def export(checkpoint: str, out: Path, config: str | None = None) -> float:
    """Write `out` if ONNX Runtime agrees with PyTorch on it. Returns their relative difference."""
    with Outputs(out.parent, checkpoint, keep=[checkpoint]).writing(out.name) as draft:
        return _write_and_check(checkpoint, draft, config)


def _write_and_check(checkpoint: str, out: Path, config: str | None) -> float:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("exporting needs more packages: pip install onnx onnxruntime onnxscript")
    import onnxruntime

    model = load_model(checkpoint, config, device="cpu")
    if not isinstance(model, TransformerDetector | TransCenter):
        raise InputError(f"{checkpoint}: its {type(model).__name__} is not one of dab-mm's models")
    graph = graph_of(model)
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        inputs = graph.example(*CHECKED_SHAPE)
        expected = graph.eval()(**inputs)
        export_onnx(graph, graph.example(*TRACED_SHAPE), list(expected), _metadata(model), out)

        session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
        outputs = session.run(list(expected), {name: x.numpy() for name, x in inputs.items()})
        difference = max(map(_difference, map(torch.from_numpy, outputs), expected.values()))
        if not difference <= TOLERANCE:
            raise InputError(f"{checkpoint}: its export differs from PyTorch by {difference:.1e}")
    return difference


def _difference(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).abs().max() / expected.abs().max().clamp(min=1)
    return float(error.nan_to_num(torch.inf))


def _metadata(model: Any) -> dict[str, str]:
    settings = model.cfg.model.data_preprocessor
    steps = dicts_in(datasets_of(model.cfg, "test"))
    resize = next((step for step in steps if "scale" in step), None)
    preprocessing = dict(
        channel_order="RGB" if settings.get("bgr_to_rgb") else "BGR",
        mean=settings.get("mean"),
        std=settings.get("std"),
        resize=resize,
    )
    if settings.type == "dab_mm.CanvasPreprocessor":
        canvas = model.data_preprocessor
        preprocessing["canvas"] = dict(size=canvas.size, boxes_on_canvas=canvas.boxes_on_canvas)
    sigmoid = getattr(model.bbox_head, "use_sigmoid", True)
    return {
        "classes": json.dumps(model.dataset_meta["classes"]),
        "preprocessing": json.dumps(preprocessing),
        "activation": json.dumps("sigmoid" if sigmoid else "softmax"),
    }
