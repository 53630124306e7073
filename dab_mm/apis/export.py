"""Exporting a model to ONNX, and checking the file against PyTorch."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from torch import Tensor, nn

from dab_mm.apis.models import load_model
from dab_mm.compat.onnx_export import export_onnx
from dab_mm.data.config_parts import datasets_of, dicts_in
from dab_mm.detection.detector import TransformerDetector
from dab_mm.errors import InputError
from dab_mm.tracking import TransCenter
from dab_mm.tracking.targets import STRIDE

TRACED_SHAPE, CHECKED_SHAPE = (2, 352, 416), (3, 264, 328)  # batch, height, width
TOLERANCE = 1e-3  # of an output's largest value


class DetectorGraph(nn.Module):
    def __init__(self, model: TransformerDetector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, padding: Tensor) -> dict[str, Tensor]:
        head_inputs = self.model.decode(self.model.encode(images, padding))
        logits, boxes = self.model.bbox_head(*(layers[-1:] for layers in head_inputs))
        return {"logits": logits[0], "boxes": boxes[0]}

    def example(self, *shape: int) -> dict[str, Tensor]:
        return {"images": torch.randn(shape[0], 3, *shape[1:]), "padding": _padding(*shape)}


class TransCenterGraph(nn.Module):
    def __init__(self, model: TransCenter) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, images: Tensor, previous_images: Tensor, previous_heatmap: Tensor, padding: Tensor
    ) -> dict[str, Tensor]:
        pairs = torch.stack([images, previous_images], 1)
        return self.model(pairs, mode="tensor", previous_heatmap=previous_heatmap, padding=padding)

    def example(self, batch: int, height: int, width: int) -> dict[str, Tensor]:
        return {
            "images": torch.randn(batch, 3, height, width),
            "previous_images": torch.randn(batch, 3, height, width),
            "previous_heatmap": torch.rand(batch, 1, height // STRIDE, width // STRIDE),
            "padding": _padding(batch, height, width),
        }


def graph_of(model: TransformerDetector | TransCenter) -> DetectorGraph | TransCenterGraph:
    """`model` as a function from tensors to tensors, to export or to compile."""
    return TransCenterGraph(model) if isinstance(model, TransCenter) else DetectorGraph(model)


def _padding(batch: int, height: int, width: int) -> Tensor:
    padding = torch.zeros(batch, height, width, dtype=torch.bool)
    padding[1, :, -width // 4 :] = padding[-1, -height // 4 :] = True
    return padding


def export(checkpoint: str | Path, out: Path, config: str | Path | Config | None = None) -> float:
    """Write `out`, and check it in ONNX Runtime. Returns the relative difference from PyTorch."""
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
