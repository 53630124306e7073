"""The deformable operators at TransCenter's sizes, beside mmcv's and torchvision's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

from harness import OURS, Outputs, Row, Steps

# isort: split
import torch
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch
from torch import Tensor
from torchvision.ops import deform_conv2d

from dab_mm.ops.deformable import modulated_deform_conv2d, multi_scale_deformable_attn

FRAME = (640, 1088)


def attention_inputs(frame: tuple[int, int] = FRAME) -> list:
    levels = [(frame[0] // stride, frame[1] // stride) for stride in (8, 16, 32, 64)]
    sizes = torch.tensor(levels)
    cells = [torch.cartesian_prod(*map(torch.arange, size)).flip(1) for size in levels]
    centres = torch.cat([(xy + 0.5) / size.flip(0) for xy, size in zip(cells, sizes, strict=True)])
    offsets = 3 * torch.randn(1, len(centres), 8, 4, 4, 2) / sizes.flip(1)[:, None]
    weights = torch.randn(1, len(centres), 8, 16).softmax(-1).unflatten(-1, (4, 4))
    points = centres[:, None, None, None] + offsets
    return [torch.randn(1, len(centres), 8, 32), levels, points, weights]


def convolution_inputs(size: tuple[int, int], channels: int) -> list:
    where = 2 * torch.randn(1, 18, *size), torch.rand(1, 9, *size)
    return [torch.randn(1, 256, *size), *where, torch.randn(channels, 256, 3, 3) / 48]


def mmcvs_attention(value: Tensor, levels: list, *where: Tensor) -> Tensor:
    return multi_scale_deformable_attn_pytorch(value, torch.tensor(levels), *where)


def torchvisions_convolution(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    return deform_conv2d(x, offset, weight, padding=1, mask=mask)


ATTENTION = {OURS: multi_scale_deformable_attn, "mmcv in PyTorch": mmcvs_attention}
CONVOLUTION = {
    OURS: partial(modulated_deform_conv2d, padding=1),
    "torchvision": torchvisions_convolution,
}
CASES = {
    "attention, 14,450 queries": (ATTENTION, attention_inputs),
    "convolution, 256 to 64 at 160x272": (CONVOLUTION, partial(convolution_inputs, (160, 272), 64)),
}


def run(operator: Callable, inputs: list, backward: bool) -> Outputs:
    """The output, and the gradients of the first and the last input."""
    inputs = [x.detach().requires_grad_(backward) if torch.is_tensor(x) else x for x in inputs]
    output = operator(*inputs)
    if not backward:
        return [output]
    output.backward(output.detach())
    return [output, inputs[0].grad, inputs[-1].grad]


def steps(operator: Callable, draw: Callable, backward: bool, device: str = "cpu") -> Steps:
    inputs = [x.to(device) if torch.is_tensor(x) else x for x in draw()]
    return repeat(partial(run, operator, inputs, backward))


def rows() -> Iterator[Row]:
    for name, (operators, draw) in CASES.items():
        for backward in (False, True):
            contenders = {who: partial(steps, f, draw, backward) for who, f in operators.items()}
            yield Row(f"Deformable {name}{', with backward' * backward}", contenders, 2, 1)
