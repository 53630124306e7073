"""PyTorch's ONNX exporter, which keeps sizes free only in new releases."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.errors import InputError

OPSET = 18


def export_onnx(
    graph: nn.Module,
    example: Mapping[str, Tensor],
    output_names: list[str],
    inner_names: list[str],
    metadata: Mapping[str, str],
    path: Path,
) -> None:
    """Each input's first axis and last two stay free, except for an axis of (x, y).

    The `graph`'s last outputs get the `inner_names`, and stay inside the file under them.
    """
    if not hasattr(torch.export.Dim, "DYNAMIC"):
        raise InputError(f"exporting needs PyTorch 2.6 or newer, not {torch.__version__}")
    free = {}
    for name, x in example.items():
        axes = (0, 1) if x.shape[-1] == 2 else (0, x.dim() - 2, x.dim() - 1)
        free[name] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(
            graph,
            tuple(example.values()),
            input_names=list(example),
            output_names=[*output_names, *inner_names],
            opset_version=OPSET,
            dynamic_shapes=(tuple(free.values()),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    _drop_nan_guards(program.model)
    for _ in inner_names:
        program.model.graph.outputs.pop()
    for node in program.model.graph:  # stack traces, with this machine's paths
        node.metadata_props.clear()
    program.model.metadata_props.update(metadata)
    program.save(path, external_data=False)


def _drop_nan_guards(model: Any) -> None:
    """The exporter zeroes the NaNs of masked attention, which keeps OpenVINO from fusing it.

    The mask is a finite number, so only a broken model has NaNs there, and those should show.
    """
    from onnxscript.rewriter import RewriteRule, rewrite

    def guarded(op: Any, scores: Any, zero: Any) -> Any:
        weights = op.Softmax(scores, axis=-1)
        return op.Where(op.IsNaN(weights), zero, weights)

    def unguarded(op: Any, scores: Any, zero: Any) -> Any:
        return op.Softmax(scores, axis=-1)

    rewrite(model, [RewriteRule(guarded, unguarded)])
