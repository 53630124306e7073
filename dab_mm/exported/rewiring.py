"""Making inputs and outputs of a file's inner tensors."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dab_mm.exported.reading import read_onnx

FreeShapes = Mapping[str, Sequence[int | None]]  # by name. None is an axis of any length.


def rewired(path: Path, extra_inputs: FreeShapes, extra_outputs: Sequence[str]) -> bytes:
    """The file's model, without the nodes that served only to compute the `extra_inputs`."""
    from onnx import TensorProto, helper, utils

    model = read_onnx(path)
    graph = model.graph
    for name, shape in extra_inputs.items():
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    add_outputs(graph, extra_outputs)
    if extra_inputs:
        ends = ([value.name for value in values] for values in (graph.input, graph.output))
        model = utils.Extractor(model).extract_model(*ends)
    return model.SerializeToString()


def add_outputs(graph: Any, names: Iterable[str]) -> None:
    """Make outputs of these float tensors of an `onnx.GraphProto`, unless they already are."""
    from onnx import TensorProto, helper

    for name in sorted({*names} - {output.name for output in graph.output}):
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
