"""What is imported as ``mmcv._ext`` on mmcv-lite: NMS and RoIAlign from torchvision."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torchvision
from torch import Tensor


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode == 0:
        _refuse("roi_align with pool_mode='max'")
    size = (aligned_height, aligned_width)
    output.copy_(
        torchvision.ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned)
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    **options: Any,
) -> None:
    # Average pooling is linear, so its gradient is the same at any input.
    with torch.enable_grad():
        features = torch.zeros_like(grad_input, requires_grad=True)
        output = torch.empty_like(grad_output)
        roi_align_forward(features, rois, output, argmax_y, argmax_x, **options)
    grad_input.copy_(torch.autograd.grad(output, features, grad_output)[0])


def _refuse(operator: str) -> NoReturn:
    raise NotImplementedError(
        f"{operator} needs compiled mmcv, and mmcv-lite is installed. On a PyTorch that mmcv "
        "supports, get it with: pip uninstall mmcv-lite && pip install openmim && "
        "mim install mmcv==2.1.0"
    )


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _refuse(name)
