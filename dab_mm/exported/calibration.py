"""Measuring the maps inside an exported model's backbone, on some images.

ONNX Runtime's own calibrator gives no means, runs the whole model, and ignores limits on threads.
"""

from collections.abc import Collection, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, utils

from dab_mm.errors import InputError
from dab_mm.exported.description import Preprocessing
from dab_mm.exported.runtimes import Arrays, load_network

_PICTURE_INPUTS = ("images", "previous_images")
_REDUCTIONS = ("ReduceMin", "ReduceMax", "GlobalAveragePool")


class Statistics(NamedTuple):
    """Of a map [B, C, H, W], over all the images."""

    lowest: np.float32
    highest: np.float32
    means: np.ndarray  # [C]


def calibrate(
    model: ModelProto,
    names: Collection[str],
    preprocessing: Preprocessing,
    images: Iterable[np.ndarray],
) -> dict[str, Statistics]:
    """The statistics of the tensors `names` on BGR `images`, which are held one at a time."""
    inputs = [value.name for value in model.graph.input if value.name in _PICTURE_INPUTS]
    with TemporaryDirectory() as folder:
        path = Path(folder, "measuring.onnx")
        onnx.save(_measuring_model(model, inputs, names), path)
        measure = load_network(path)
        batches = (_as_batch(image, preprocessing) for image in images)
        runs = [measure(dict.fromkeys(inputs, batch)) for batch in batches]
    if not runs:
        raise InputError("there is no image to calibrate on")
    return {name: _statistics_of(name, runs) for name in names}


def _measuring_model(model: ModelProto, inputs: list[str], names: Collection[str]) -> ModelProto:
    """`model` as far as the tensors `names`, with their reductions as its only outputs."""
    backbone = utils.Extractor(model).extract_model(inputs, sorted(names))
    graph = backbone.graph
    del graph.output[:]
    for name in sorted(names):
        for reduction in _REDUCTIONS:
            output = f"{name}/{reduction}"
            graph.node.append(helper.make_node(reduction, [name], [output]))
            graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, None))
    return backbone


def _as_batch(image: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    batch, _ = preprocessing.padded([preprocessing.normalised(preprocessing.resizing(image))])
    return batch


def _statistics_of(name: str, runs: list[Arrays]) -> Statistics:
    lows, highs, means = (np.concatenate([run[f"{name}/{r}"] for run in runs]) for r in _REDUCTIONS)
    return Statistics(lows.min(), highs.max(), means.mean((0, 2, 3)))
