"""A model as a function from tensors to tensors, for ONNX and for `torch.compile`."""

import torch
from torch import Tensor, nn

from dab_mm.detection.detector import TransformerDetector
from dab_mm.tracking import TransCenter, TransCenterV2
from dab_mm.tracking.targets import STRIDE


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


def _padding(batch: int, height: int, width: int) -> Tensor:
    padding = torch.zeros(batch, height, width, dtype=torch.bool)
    padding[1, :, -width // 4 :] = padding[-1, -height // 4 :] = True
    return padding
