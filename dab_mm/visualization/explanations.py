"""Pictures of how a detector came to its answer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.dataset import pseudo_collate
from torch import Tensor, nn

from dab_mm.layers import ConditionalCrossAttention, MultiScaleDeformableAttention
from dab_mm.layers.tokens import content_box
from dab_mm.ops.gather import as_sizes
from dab_mm.visualization.boxes import as_pixels, draw_box, draw_tag
from dab_mm.visualization.heatmaps import overlay_heatmap

PANEL_SIDE = 480
WHITE = (255, 255, 255)

_ADDING_HOOK = threading.Lock()  # PyTorch numbers hooks with a plain counter


@torch.no_grad()
def explain_detection(
    model: Any, packed: dict[str, Any], image: np.ndarray, box: np.ndarray
) -> np.ndarray:
    """For the query that gave `box`: its boxes layer by layer, and its last cross-attention.

    `packed` is what the test pipeline makes of `image`.
    """
    batch = model.data_preprocessor(pseudo_collate([packed]))
    attention = model.decoder.layers[-1].cross_attn
    deformable = isinstance(attention, MultiScaleDeformableAttention)
    with (
        _recorded(attention if deformable else attention.attend) as attention_call,
        _recorded(model.decoder.layers[0].cross_attn) as first_call,
        _recorded(model.positional_encoding) as encoding_call,
        _recorded(model.bbox_head) as head_call,
    ):
        boxes = model(**batch, mode="tensor")[1][:, 0].cpu()

    # Boxes are shares of `img_shape`, and attention covers the input. Either may be padded.
    sample, input_size = batch["data_samples"][0], batch["inputs"].shape[:1:-1]
    width, height = content_box(sample)[2:]
    box_to_image = torch.tensor([sample.img_shape[1] / width, sample.img_shape[0] / height] * 2)
    input_to_image = torch.tensor([input_size[0] / width, input_size[1] / height])

    boxes = boxes * box_to_image
    size = torch.tensor([*image.shape[1::-1]] * 2)
    corner_errors = bbox_cxcywh_to_xyxy(boxes[-1]).clamp(0, 1) * size - torch.from_numpy(box)
    query = int(corner_errors.abs().sum(1).argmin())

    panel = mmcv.imrescale(image, (PANEL_SIDE, PANEL_SIDE), interpolation="area")
    anchors = [references[0, 0, query].cpu() for references in head_call.args[1:]]
    if deformable:  # the head gets a point as a box, if later layers have boxes
        anchors[0] = anchors[0][: first_call.kwargs["reference_points"].shape[-1]]
    anchors = [anchor * box_to_image[: len(anchor)] for anchor in anchors]
    title = "anchor, layer by layer" if anchors else "box, layer by layer"
    panels = {title: _draw_anchors(panel, [*anchors, *boxes[:, query]])}
    if deformable:
        with model.autocast(batch["inputs"]):
            points, weights = _sampled_points(attention, attention_call.kwargs, query)
        panels["sampled points"] = _draw_points(panel, points * input_to_image, weights)
    else:
        queries, keys, _, padding = attention_call.args[:4]
        map_size = encoding_call.args[0].shape[1:]
        for name, weights in _attention_terms(attention, queries, keys, padding, query).items():
            heatmap = (weights / weights.max()).view(map_size).cpu().numpy()
            heatmap = cv2.resize(heatmap, input_size)[:height, :width]
            panels[name] = overlay_heatmap(panel, heatmap)
    for title, picture in panels.items():
        draw_box(picture, box * panel.shape[0] / image.shape[0], WHITE)
        draw_tag(picture, title, 0, 0, WHITE)
    pictures = list(panels.values())
    return np.vstack([np.hstack(pictures[i : i + 2]) for i in range(0, len(pictures), 2)])


@contextmanager
def _recorded(module: nn.Module) -> Iterator[SimpleNamespace]:
    """The `args` and `kwargs` of this thread's last call of `module`."""
    thread = threading.get_ident()
    call = SimpleNamespace()

    # Another thread may get here just as the hook is removed, and then passes no `kwargs`.
    def record(_: nn.Module, args: tuple, kwargs: dict | None = None) -> None:
        if threading.get_ident() == thread:
            call.args, call.kwargs = args, kwargs

    with _ADDING_HOOK:
        hook = module.register_forward_pre_hook(record, with_kwargs=True)
    with hook:
        yield call


def _sampled_points(
    attention: MultiScaleDeformableAttention, inputs: dict[str, Any], query: int
) -> tuple[Tensor, Tensor]:
    """Where a query sampled, [N, 2], and each sample's weight."""
    query_with_pos = inputs["query"] + inputs["query_pos"]
    sizes = as_sizes(inputs["spatial_shapes"])
    located = attention.locate(query_with_pos, inputs["reference_points"], sizes)
    points, weights = (tensor[0, query].float().cpu() for tensor in located)
    return points.view(-1, 2), weights.flatten()


def _attention_terms(
    attention: Any, queries: Tensor, keys: Tensor, padding: Tensor | None, query: int
) -> dict[str, Tensor]:
    """A query's attention to each token, averaged over the heads, by each term of its score."""
    queries, keys = (attention.split_heads(x[0].float()) for x in (queries, keys))
    terms = {"attention": slice(None)}
    if isinstance(attention, ConditionalCrossAttention) and not attention.add_position:
        half = keys.shape[-1] // 2
        terms = {"content": slice(half), "position": slice(half, None), "combined": slice(None)}
    weights = {}
    for name, channels in terms.items():
        scores = (queries[query] * keys)[..., channels].sum(-1) / keys.shape[-1] ** 0.5
        if padding is not None:
            scores[padding[0]] = -torch.inf
        weights[name] = scores.softmax(0).mean(1)
    return weights


def _draw_anchors(panel: np.ndarray, anchors: list[Tensor]) -> np.ndarray:
    """Normalised boxes or points, coloured from blue to red in their order."""
    picture, size = panel // 2, np.array(panel.shape[1::-1])
    shades = np.linspace(30, 225, len(anchors)).astype(np.uint8)
    colours = cv2.applyColorMap(shades, cv2.COLORMAP_TURBO).reshape(-1, 3).tolist()
    for anchor, colour in zip(anchors, colours, strict=True):
        cv2.circle(picture, as_pixels(anchor[:2].numpy() * size), 3, colour, cv2.FILLED)
        if len(anchor) == 4:
            draw_box(picture, bbox_cxcywh_to_xyxy(anchor).numpy() * np.tile(size, 2), colour)
    return picture


def _draw_points(panel: np.ndarray, points: Tensor, weights: Tensor) -> np.ndarray:
    picture, radii = panel // 2, 1 + 5 * (weights / weights.max()).sqrt()
    centres = as_pixels(points.numpy() * panel.shape[1::-1])
    for centre, radius in zip(centres, radii.tolist(), strict=True):
        cv2.circle(picture, centre, round(radius), (0, 200, 255), cv2.FILLED, cv2.LINE_AA)
    return picture
