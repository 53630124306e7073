"""Quantising an exported model's backbone to int8, with ONNX Runtime's quantiser.

Only the backbone's convolutions are quantised. They are most of a model's work, and the layers
after them lose much more accuracy for the time that they would save.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, numpy_helper
from onnxscript.rewriter import rewrite
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule

from dab_mm.compat.telemetry import import_without_telemetry
from dab_mm.errors import InputError
from dab_mm.exported.calibration import Statistics, calibrate
from dab_mm.exported.description import Description
from dab_mm.exported.reading import read_export, read_onnx
from dab_mm.exported.rewiring import add_outputs

# Without VNNI, a CPU adds pairs of products in 16 bits, which 2 * 255 * 64 just fits.
MAX_WEIGHT = 64
_BACKBONE = "model.backbone."  # how the names of its weights start


def quantise(source: Path, out: Path, images: Iterable[np.ndarray]) -> int:
    """Write the export `source` in int8, calibrated on BGR `images`, which are held one at a time.

    Returns:
        How many convolutions are in int8.
    """
    description = read_export(source).description
    model = read_onnx(source)
    num_outputs = len(model.graph.output)
    _add_inner_outputs(model.graph, description)
    model = _with_norms_folded(model)
    nodes = _nodes_to_quantise(model.graph)
    convolutions = [node for node in nodes if node.op_type == "Conv"]
    if not convolutions:
        raise InputError(f"{source}: its backbone has no float32 convolutions to quantise")

    # A ReLU becomes the clamping of its input, so the two share one range.
    relus = {node.input[0]: node.output[0] for node in nodes if node.op_type == "Relu"}
    measured = _activations_of(nodes) - relus.keys()
    statistics = calibrate(model, measured, description.preprocessing, images)
    statistics |= {before: statistics[after] for before, after in relus.items()}

    _correct_biases(model.graph, convolutions, statistics)
    model = _with_qdq(model, nodes, statistics)
    del model.graph.output[num_outputs:]
    onnx.save(model, out)
    return len(convolutions)


def _add_inner_outputs(graph: GraphProto, description: Description) -> None:
    """The tensors that a tracker asks for. Only an output is sure to keep its name and meaning."""
    queries = description.tracking and description.tracking.track_queries
    named = {description.appearance, *((queries.level, queries.features) if queries else ())}
    add_outputs(graph, filter(None, named))


def _quantisable_convolutions(graph: GraphProto) -> list[NodeProto]:
    """The backbone's, but for grouped ones and the first, whose 3 channels gain no speed."""
    weights = {w.name: w for w in graph.initializer if w.name.startswith(_BACKBONE)}
    return [
        node
        for node in graph.node
        if node.op_type == "Conv"
        and node.input[1] in weights
        and weights[node.input[1]].dims[1] > 3
        and all(setting.i == 1 for setting in node.attribute if setting.name == "group")
    ]


def _with_norms_folded(model: ModelProto) -> ModelProto:
    """The exporter leaves the batch norms of convolutions that a tracker's two frames share."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for index, convolution in enumerate(_quantisable_convolutions(model.graph)):
        weight, *bias = (numpy_helper.to_array(tensors[name]) for name in convolution.input[1:])
        own = dict(weight=weight, bias=bias[0] if bias else np.zeros(len(weight), np.float32))
        copies = [numpy_helper.from_array(own[key], f"{_BACKBONE}{index}.{key}") for key in own]
        model.graph.initializer.extend(copies)
        convolution.input[1:] = [copy.name for copy in copies]
    return rewrite(model, [fuse_batchnorm_into_conv_rule])


def _nodes_to_quantise(graph: GraphProto) -> list[NodeProto]:
    """With the shortcuts and ReLUs between the convolutions, so that maps stay in 8 bits."""
    nodes = _quantisable_convolutions(graph)
    quantised = _activations_of(nodes)
    num_uses = Counter(name for node in graph.node for name in node.input)
    for node in graph.node:
        is_glue = node.op_type == "Add" or (node.op_type == "Relu" and num_uses[node.input[0]] == 1)
        if is_glue and quantised.issuperset(node.input):
            nodes.append(node)
            quantised.update(node.output)
    return nodes


def _activations_of(nodes: Iterable[NodeProto]) -> set[str]:
    """Each input of a shortcut is also the input or the output of another of the `nodes`."""
    return {name for node in nodes for name in (node.input[0], node.output[0])}


def _correct_biases(
    graph: GraphProto, convolutions: Iterable[NodeProto], statistics: Mapping[str, Statistics]
) -> None:
    """Rounding its weights shifts each channel's mean. Its bias takes that shift back."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for convolution in convolutions:
        input_name, weight_name, bias_name = convolution.input
        weight, bias = (numpy_helper.to_array(tensors[name]) for name in (weight_name, bias_name))
        steps = np.abs(weight).max((1, 2, 3), keepdims=True).clip(min=1e-30) / MAX_WEIGHT
        rounding_errors = np.round(weight / steps) * steps - weight
        shifts = rounding_errors.sum((2, 3)) @ statistics[input_name].means
        tensors[bias_name].CopyFrom(numpy_helper.from_array(bias - shifts, bias_name))


def _with_qdq(
    model: ModelProto, nodes: Collection[NodeProto], statistics: Mapping[str, Statistics]
) -> ModelProto:
    library = import_without_telemetry("onnxruntime.quantization")
    ranges = {name: (found.lowest, found.highest) for name, found in statistics.items()}
    quantiser = library.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=True,  # to MAX_WEIGHT
        weight_qType=library.QuantType.QInt8,
        activation_qType=library.QuantType.QUInt8,
        tensors_range=library.TensorsData(library.CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=[node.op_type for node in nodes],
        extra_options={},
    )
    quantiser.quantize_model()
    quantiser.model.topological_sort()
    return quantiser.model.model
