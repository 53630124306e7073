"""Pictures of how a model came to its answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor

from dab_mm.layers import ConditionalCrossAttention, MultiScaleDeformableAttention
from dab_mm.visualization.boxes import as_pixels, draw_box, draw_tag, line_width

PANEL_SIDE = 480
WHITE, ARROW = (255, 255, 255), (80, 255, 80)
ARROW_MIN_SCORE = 0.3


@torch.no_grad()
def explain_detection(
    model: Any, inputs: Tensor, sample: DetDataSample, image: np.ndarray, box: np.ndarray
) -> np.ndarray:
    """For the query that gave `box`: its boxes layer by layer, and its last cross-attention.

    `inputs` [3, H, W] are the model's view of `image`, and may be padded.
    """
    height, width = sample.img_shape[:2]
    attention = model.decoder.layers[-1].cross_attn
    deformable = isinstance(attention, MultiScaleDeformableAttention)
    with (
        _recorded(attention, "locate" if deformable else "attend") as looked,
        _recorded(model.positional_encoding, "forward") as coded,
        _recorded(model.bbox_head, "forward") as headed,
    ):
        boxes = model(inputs[None, :, :height, :width], mode="tensor")[1][:, 0].cpu()
    size = torch.tensor([*image.shape[1::-1]] * 2)
    misses = bbox_cxcywh_to_xyxy(boxes[-1]).clamp(0, 1) * size - torch.from_numpy(box)
    query = int(misses.abs().sum(1).argmin())

    panel = mmcv.imrescale(image, (PANEL_SIDE, PANEL_SIDE), interpolation="area")
    anchors = [references[0, 0, query].cpu() for references in headed["arguments"][1:]]
    panels = {
        "anchor, layer by layer" if anchors else "box, layer by layer": _steps(
            panel, [*anchors, *boxes[:, query]]
        )
    }
    if deformable:
        points, weights = (tensor[0, query].float().cpu() for tensor in looked["result"])
        panels["sampled points"] = _points(panel, points.view(-1, 2), weights.flatten())
    else:
        queries, keys = (attention.split_heads(x[0].float()) for x in looked["arguments"][:2])
        terms = {"attention": slice(None)}
        if isinstance(attention, ConditionalCrossAttention) and not attention.add_position:
            half = keys.shape[-1] // 2
            terms = {"content": slice(half), "position": slice(half, None), "combined": slice(None)}
        for name, channels in terms.items():
            scores = (queries[query] * keys)[..., channels].sum(-1) / keys.shape[-1] ** 0.5
            shares = scores.softmax(0).mean(1).view(coded["arguments"][0].shape[1:])
            panels[name] = _glowing(panel, (shares / shares.max()).cpu().numpy())
    for title, picture in panels.items():
        draw_box(picture, box * panel.shape[0] / image.shape[0], WHITE)
        draw_tag(picture, title, 0, 0, WHITE)
    pictures = list(panels.values())
    return np.vstack([np.hstack(pictures[i : i + 2]) for i in range(0, len(pictures), 2)])


def explain_frame(image: np.ndarray, frame: DetDataSample) -> np.ndarray:
    """TransCenter's heatmap, and an arrow to each centre from where it was the frame before."""
    picture = _glowing(image, frame.heatmap.cpu().numpy())
    peaks = frame.pred_instances[frame.pred_instances.scores >= ARROW_MIN_SCORE].numpy()
    centres = (peaks.bboxes[:, :2] + peaks.bboxes[:, 2:]) / 2
    for then, now in zip(as_pixels(centres + peaks.displacements), as_pixels(centres), strict=True):
        cv2.arrowedLine(picture, then, now, ARROW, line_width(picture) + 1, cv2.LINE_AA, 0, 0.3)
    return picture


@contextmanager
def _recorded(module: Any, name: str) -> Iterator[dict[str, Any]]:
    """The positional arguments and the result of the last call of a module's method."""
    method = getattr(module, name)
    call: dict[str, Any] = {}

    def record(*arguments: Any, **keywords: Any) -> Any:
        call.update(arguments=arguments, result=method(*arguments, **keywords))
        return call["result"]

    setattr(module, name, record)
    try:
        yield call
    finally:
        delattr(module, name)


def _steps(panel: np.ndarray, anchors: list[Tensor]) -> np.ndarray:
    """From blue to red. An anchor may be a point."""
    picture, size = panel // 2, np.array(panel.shape[1::-1])
    shades = np.linspace(30, 225, len(anchors)).astype(np.uint8)
    colours = cv2.applyColorMap(shades, cv2.COLORMAP_TURBO).reshape(-1, 3).tolist()
    for anchor, colour in zip(anchors, colours, strict=True):
        cv2.circle(picture, as_pixels(anchor[:2].numpy() * size), 3, colour, cv2.FILLED)
        if len(anchor) == 4:
            draw_box(picture, bbox_cxcywh_to_xyxy(anchor).numpy() * np.tile(size, 2), colour)
    return picture


def _points(panel: np.ndarray, points: Tensor, weights: Tensor) -> np.ndarray:
    picture, radii = panel // 2, 1 + 5 * (weights / weights.max()).sqrt()
    centres = as_pixels(points.numpy() * panel.shape[1::-1])
    for centre, radius in zip(centres, radii.tolist(), strict=True):
        cv2.circle(picture, centre, round(radius), (0, 200, 255), cv2.FILLED, cv2.LINE_AA)
    return picture


def _glowing(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """`image` under a map of values from 0 to 1."""
    levels = cv2.resize((255 * heat).astype(np.uint8), image.shape[1::-1])
    return cv2.addWeighted(image, 0.4, cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), 0.8, 0)
