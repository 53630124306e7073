"""mmcv's own autograd functions, which stock models call on a GPU, through our stand-in."""

import mmcv.ops
import pytest
import torch
import torch.nn.functional as F
from helpers import COMPILED_MMCV
from mmcv.ops import multi_scale_deform_attn as attention
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from test_deformable_ops import assert_same, attention_inputs, conv_inputs, torchvision_conv
from torchvision.ops import deform_conv2d

pytestmark = pytest.mark.skipif(COMPILED_MMCV, reason="compiled mmcv needs no stand-in")

GEOMETRY = (2, 1), (1, 2), (1, 2)  # stride, padding and dilation, from 5x6 to 3x6


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_focal_loss(reduction, is_weighted):
    class_weights = torch.tensor([0.5, 2.0, 3.0])

    def served(logits, labels):
        weight = class_weights if is_weighted else None
        return mmcv.ops.sigmoid_focal_loss(logits, labels, 1.5, 0.3, weight, reduction)

    def plain(logits, labels):
        weight = F.pad(class_weights, (0, 1), value=1)[labels] if is_weighted else None
        return py_sigmoid_focal_loss(logits, F.one_hot(labels)[:, :3], weight, 1.5, 0.3, reduction)

    assert_same(served, plain, (5 * torch.randn(12, 3), torch.arange(12) % 4), torch.float32)


def served_attention(value, sizes, points, weights):
    starts = torch.tensor([0, 20])
    return attention.MultiScaleDeformableAttnFunction.apply(
        value, sizes, starts, points, weights, 64
    )


def test_deformable_attention():
    plain = attention.multi_scale_deformable_attn_pytorch
    assert_same(served_attention, plain, attention_inputs(), torch.float32)


@pytest.mark.parametrize("groups", [(1, 1), (2, 3)])
def test_deformable_convolution(groups):
    def plain(input, offset, weight, stride, padding, dilation, *groups):
        return deform_conv2d(input, offset, weight, None, stride, padding, dilation)

    input, offset, _, weight, _ = conv_inputs(2, (5, 6), (3, 6), (3, 3), *groups)
    tensors = input, offset, weight
    assert_same(mmcv.ops.deform_conv2d, plain, tensors, torch.float32, *GEOMETRY, *groups)


@pytest.mark.parametrize("groups", [(1, 1), (2, 3)])
def test_modulated_deformable_convolution(groups):
    *tensors, bias = conv_inputs(2, (5, 6), (3, 6), (3, 3), *groups)
    operators = mmcv.ops.modulated_deform_conv2d, torchvision_conv
    assert_same(*operators, (*tensors, bias), torch.float32, *GEOMETRY, *groups)
    assert_same(*operators, tensors, torch.float32, None, *GEOMETRY, *groups)


def test_half_precision_stays_half():
    value, *where = attention_inputs()
    value = value.half().requires_grad_()
    output = served_attention(value, *where)
    output.sum().backward()
    expected = attention.multi_scale_deformable_attn_pytorch(value.float(), *where)
    assert output.dtype == value.grad.dtype == torch.float16
    assert (output - expected).abs().max() < 0.01 * expected.abs().max()


def test_the_stand_in_is_not_taken_for_compiled_mmcv():
    from mmcv.utils.ext_loader import check_ops_exist
    from mmengine.utils.dl_utils import mmcv_full_available

    assert not mmcv_full_available() and not check_ops_exist()
