"""What is imported as ``mmcv._ext`` on mmcv-lite: the operators that stock detectors call.

They come from torchvision and from our own. As mmcv expects, most write their results into tensors
that they are given.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from dab_mm.ops.deformable import modulated_deform_conv2d, multi_scale_deformable_attn
from dab_mm.ops.gather import at_least_float32


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores, iou_threshold)


def roi_align_forward(
    features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **settings: Any
) -> None:
    output.copy_(_roi_align(features, rois, **settings))


def roi_align_backward(grad: Tensor, rois: Tensor, *buffers: Tensor, **settings: Any) -> None:
    grad_features = buffers[-1]
    features = torch.zeros_like(grad_features)  # the gradient is the same at any input
    pool = partial(_roi_align, rois=at_least_float32(rois), **settings)
    _write_gradients(pool, [features], grad, [grad_features])


def _roi_align(
    features: Tensor,
    rois: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    if pool_mode == 0:
        _refuse("roi_align with pool_mode='max'")
    size = aligned_height, aligned_width
    return torchvision.ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned)


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **settings: Any
) -> None:
    output.copy_(_focal_loss(at_least_float32(logits), labels, weight, **settings))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, slopes: Tensor, **settings: Any
) -> None:
    loss = partial(_focal_loss, labels=labels, weight=weight, **settings)
    _write_gradients(loss, [logits], torch.ones_like(logits), [slopes])


def _focal_loss(
    logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    """Each element's loss [N, C]. The label C is the background, whose `weight` is 1."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    targets = (labels[:, None] == classes).to(logits.dtype)
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets, alpha, gamma)
    return loss * F.pad(weight, (0, 1), value=1)[labels, None] if weight.numel() else loss


def ms_deform_attn_forward(
    value: Tensor, sizes: Tensor, starts: Tensor, points: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    return multi_scale_deformable_attn(value, sizes, points, weights).to(value.dtype)


def ms_deform_attn_backward(
    value: Tensor,
    sizes: Tensor,
    starts: Tensor,
    points: Tensor,
    weights: Tensor,
    grad: Tensor,
    *gradients: Tensor,
    im2col_step: int,
) -> None:
    def attend(value: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        return multi_scale_deformable_attn(value, sizes, points, weights)

    _write_gradients(attend, [value, points, weights], grad, gradients)


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *buffers: Tensor, **settings: Any
) -> None:
    output.copy_(_deform_conv(*map(at_least_float32, (input, offset, weight)), **settings))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    *buffers: Tensor,
    **settings: Any,
) -> None:
    convolve = partial(_deform_conv, **settings)
    _write_gradients(convolve, [input, offset, weight], grad, [grad_input, grad_offset, None])


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_weight: Tensor,
    *buffers: Tensor,
    **settings: Any,
) -> None:
    weight = torch.zeros_like(grad_weight)  # the gradient is the same at any weight
    convolve = partial(_deform_conv, **settings)
    _write_gradients(convolve, [input, offset, weight], grad, [None, None, grad_weight])


def _deform_conv(input: Tensor, offset: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    mask = torch.ones_like(offset[:, ::2])
    pairs = [(settings[f"{name}H"], settings[f"{name}W"]) for name in ("d", "pad", "dilation")]
    stride, padding, dilation = pairs
    groups = settings["group"], settings["deformable_group"]
    return modulated_deform_conv2d(
        input, offset, mask, weight, None, stride, padding, dilation, *groups
    )


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **settings: Any,
) -> None:
    tensors = map(at_least_float32, (input, weight, bias, offset, mask))
    output.copy_(_modulated_deform_conv(*tensors, **settings))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    *gradients_and_grad: Tensor,
    **settings: Any,
) -> None:
    *gradients, grad = gradients_and_grad
    convolve = partial(_modulated_deform_conv, **settings)
    _write_gradients(convolve, [input, weight, bias, offset, mask], grad, gradients)


def _modulated_deform_conv(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, **settings: Any
) -> Tensor:
    names = "stride", "pad", "dilation"
    stride, padding, dilation = ((settings[f"{name}_h"], settings[f"{name}_w"]) for name in names)
    groups = settings["group"], settings["deformable_group"]
    real_bias = bias if settings["with_bias"] else None
    return modulated_deform_conv2d(
        input, offset, mask, weight, real_bias, stride, padding, dilation, *groups
    )


@torch.enable_grad()
def _write_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad: Tensor,
    targets: Sequence[Tensor | None],
) -> None:
    """Run `function` again, and write each input's gradient into its target, if it has one."""
    variables = [
        at_least_float32(x.detach()).requires_grad_(target is not None)
        for x, target in zip(inputs, targets, strict=True)
    ]
    output = function(*variables)
    output.backward(grad.to(output.dtype))
    for variable, target in zip(variables, targets, strict=True):
        if target is not None and variable.grad is not None:
            target.copy_(variable.grad)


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
