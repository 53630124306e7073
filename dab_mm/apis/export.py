"""A model as a function from tensors to tensors, for ONNX and for `torch.compile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.detection.box_features import keeping_finest_map
from dab_mm.detection.detector import TransformerDetector
from dab_mm.inference.centres import STRIDE
from dab_mm.tracking import TransCenter, TransCenterV2

APPEARANCE, FINEST_LEVEL, TRACK_FEATURES = "appearance", "finest_level", "track_features"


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


class TransCenterV2Graph(nn.Module):
    def __init__(self, model: TransCenterV2) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, images: Tensor, previous_images: Tensor, previous_centres: Tensor, padding: Tensor
    ) -> dict[str, Tensor]:
        pairs = torch.stack([images, previous_images], 1)
        return self.model(pairs, mode="tensor", previous_centres=previous_centres, padding=padding)

    def example(self, batch: int, height: int, width: int) -> dict[str, Tensor]:
        num_tracks = 2 * batch + 3  # so that it differs between two examples
        map_sides = torch.tensor([width, height]) / STRIDE
        return {
            "images": torch.randn(batch, 3, height, width),
            "previous_images": torch.randn(batch, 3, height, width),
            "previous_centres": torch.rand(batch, num_tracks, 2) * map_sides,
            "padding": _padding(batch, height, width),
        }


def graph_of(
    model: TransformerDetector | TransCenter | TransCenterV2,
) -> DetectorGraph | TransCenterGraph | TransCenterV2Graph:
    """`model` as a function from tensors to tensors, to export or to compile."""
    if isinstance(model, TransformerDetector):
        return DetectorGraph(model)
    return TransCenterGraph(model) if isinstance(model, TransCenter) else TransCenterV2Graph(model)


class WithInnerTensors(nn.Module):
    """A graph whose outputs are followed by the inner tensors that a tracker needs too."""

    def __init__(self, graph: Any) -> None:
        super().__init__()
        self.model, self._run = graph.model, graph.forward  # so the weights keep their names

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        model = self.model
        if isinstance(model, TransformerDetector):
            with keeping_finest_map(model.backbone) as maps:
                return self._run(*inputs) | {APPEARANCE: maps[0]}
        if isinstance(model, TransCenter):
            with _calls_of(model.detection_fusion) as fusion:
                return self._run(*inputs) | {APPEARANCE: fusion[0].output}
        with (
            _calls_of(model.backbone) as backbone,
            _calls_of(model.fusion) as fusion,
            _calls_of(model.tracking_queries) as queries,
        ):
            outputs = self._run(*inputs)
        outputs |= {FINEST_LEVEL: fusion[0].input[0], TRACK_FEATURES: queries[0].input}
        if model.test_cfg["embeddings_from_backbone"]:
            outputs[APPEARANCE] = backbone[0].output[0]  # the current frame comes first
        return outputs


@contextmanager
def _calls_of(module: nn.Module) -> Iterator[list[SimpleNamespace]]:
    """Gives a list to which each call of `module` adds its first `input` and its `output`."""
    calls: list[SimpleNamespace] = []

    def record(_: nn.Module, inputs: tuple, output: Any) -> None:
        calls.append(SimpleNamespace(input=inputs[0], output=output))

    with module.register_forward_hook(record):
        yield calls


def _padding(batch: int, height: int, width: int) -> Tensor:
    padding = torch.zeros(batch, height, width, dtype=torch.bool)
    padding[1, :, -width // 4 :] = padding[-1, -height // 4 :] = True
    return padding
