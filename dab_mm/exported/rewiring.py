"""Making inputs and outputs of a file's inner tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dab_mm.exported.reading import read_onnx

FreeShapes = Mapping[str, Sequence[int | None]]  # by name. None is an axis of any length.


def rewired(path: Path, extra_inputs: FreeShapes, extra_outputs: Sequence[str]) -> bytes:
    """The file's model, without the nodes that served only to compute the `extra_inputs`."""
    from onnx import TensorProto, helper, utils

    model = read_onnx(path)
    graph = model.graph
    outputs = [value.name for value in graph.output]
    for name, shape in extra_inputs.items():
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    for name in sorted({*extra_outputs} - {*outputs}):
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    if extra_inputs:
        ends = ([value.name for value in values] for values in (graph.input, graph.output))
        model = utils.Extractor(model).extract_model(*ends)
    return model.SerializeToString()
