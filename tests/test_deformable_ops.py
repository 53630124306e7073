"""The deformable operators on each back end, against mmcv's and torchvision's."""

import multiprocessing
import sys
from types import SimpleNamespace

import mmcv.ops
import pytest
import torch
from helpers import COMPILED_MMCV
from hypothesis import given
from hypothesis import strategies as st
from mmcv.ops import modulated_deform_conv as mmcv_conv
from mmcv.ops import multi_scale_deform_attn as mmcv_attention
from torch.testing import assert_close
from torchvision.ops import deform_conv2d

from dab_mm.ops.backends import Backend, _chosen, choose_backend
from dab_mm.ops.cpu import deformable
from dab_mm.ops.deformable import modulated_deform_conv2d, multi_scale_deformable_attn

# float32 takes our kernel, and float64 plain PyTorch.
each_backend = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
sides, few = st.integers(1, 7), st.integers(1, 3)


def attention_inputs(sizes=((5, 4), (2, 3)), batch=2, queries=6, heads=2, channels=8, points=3):
    samples = (batch, queries, heads, len(sizes), points)
    value = torch.randn(batch, sum(height * width for height, width in sizes), heads, channels)
    return value, torch.tensor(sizes), torch.rand(*samples, 2) * 2 - 0.5, torch.rand(samples)


def conv_inputs(batch=2, size=(5, 6), out_size=(5, 6), kernel=(3, 3), groups=1, deform_groups=1):
    """The channels of 1 or 3 `deform_groups` fill the CPU kernel's vectors; those of 2 don't."""
    taps = deform_groups * kernel[0] * kernel[1]
    return (
        torch.randn(batch, 48, *size) / 2,
        torch.randn(batch, 2 * taps, *out_size) * 2,
        torch.rand(batch, taps, *out_size),
        torch.randn(6, 48 // groups, *kernel),
        torch.randn(6),
    )


def torchvision_conv(input, offset, mask, weight, bias, stride=1, padding=0, dilation=1, *groups):
    return deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)


def with_gradients(operator, tensors, dtype, *settings):
    tensors = [
        t.to(dtype).detach().requires_grad_() if t.is_floating_point() else t for t in tensors
    ]
    output = operator(*tensors, *settings)
    direction = torch.arange(output.numel()).view(output.shape).sin().to(dtype)
    gradients = torch.autograd.grad(output, [t for t in tensors if t.requires_grad], direction)
    return [tensor.double() for tensor in (output, *gradients)]


def assert_same(ours, theirs, tensors, dtype, *settings):
    expected = with_gradients(theirs, tensors, torch.float64, *settings)
    assert_close(with_gradients(ours, tensors, dtype, *settings), expected, atol=2e-4, rtol=1e-4)


@each_backend
@given(
    st.lists(st.tuples(sides, sides), min_size=1, max_size=3), few, sides, few, st.integers(1, 40)
)
def test_attention_equals_mmcv(dtype, sizes, batch, queries, heads, channels):
    tensors = attention_inputs(sizes, batch, queries, heads, channels)
    stock = mmcv_attention.multi_scale_deformable_attn_pytorch
    assert_same(multi_scale_deformable_attn, stock, tensors, dtype)


@each_backend
def test_attention_exactly_on_cells_and_borders(dtype):
    value, sizes, points, weights = attention_inputs([(4, 8)], queries=200)
    tensors = value, sizes, (points * 16).round() / 16, weights
    stock = mmcv_attention.multi_scale_deformable_attn_pytorch
    assert_same(multi_scale_deformable_attn, stock, tensors, dtype)


@each_backend
@given(st.tuples(few, few), st.tuples(few, few), st.integers(0, 2), st.integers(1, 2), few, few)
def test_conv_equals_torchvision(dtype, kernel, stride, padding, dilation, groups, deform_groups):
    probe = torch.zeros(1, 1, 6, 7), torch.zeros(1, 1, *kernel)
    out_size = torch.conv2d(*probe, None, stride, padding, dilation).shape[2:]
    tensors = conv_inputs(2, (6, 7), out_size, kernel, groups, deform_groups)
    settings = stride, padding, dilation, groups, deform_groups
    assert_same(modulated_deform_conv2d, torchvision_conv, tensors, dtype, *settings)


def test_conv_in_several_parts_exactly_on_cells_and_borders(monkeypatch):
    monkeypatch.setattr(deformable, "_SAMPLES_AT_ONCE", 3200)
    input, offset, *rest = conv_inputs(batch=1)
    tensors = input, offset.round(), *rest
    assert_same(modulated_deform_conv2d, torchvision_conv, tensors, torch.float32, 1, 1)


@pytest.mark.skipif(not COMPILED_MMCV, reason="needs compiled mmcv")
def test_conv_equals_mmcv():
    stock = mmcv.ops.modulated_deform_conv2d
    assert_same(modulated_deform_conv2d, stock, conv_inputs(), torch.float32, 1, 1)


@pytest.mark.parametrize("batch, queries", [(0, 3), (2, 0)])
def test_empty_attention(batch, queries):
    tensors = attention_inputs(batch=batch, queries=queries)
    output, grad_value, *_ = with_gradients(multi_scale_deformable_attn, tensors, torch.float32)
    assert output.shape == (batch, queries, 16)
    assert not grad_value.any()


def test_empty_conv():
    assert_same(modulated_deform_conv2d, torchvision_conv, conv_inputs(0), torch.float32, 1, 1)


@each_backend
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_point_that_is_not_finite_spoils_only_its_outputs(dtype, bad):
    value, sizes, points, weights = attention_inputs()
    points[1, 2, 0, 1, 0, 1] = bad
    points[0, 0] = 1e30  # finite, and so merely outside
    output = with_gradients(multi_scale_deformable_attn, (value, sizes, points, weights), dtype)[0]
    assert output[1, 2, :8].isnan().all() and output.isnan().sum() == 8
    assert not output[0, 0].any()

    input, offset, *rest = conv_inputs()
    offset[1, 4, 2, 3] = bad
    output = with_gradients(modulated_deform_conv2d, (input, offset, *rest), dtype, 1, 1)[0]
    assert output[1, :, 2, 3].isnan().all() and output.isnan().sum() == 6


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_values_in_half_precision_are_summed_in_float32(half):
    value, *where = attention_inputs()
    value = value.to(half).requires_grad_()
    stock = mmcv_attention.multi_scale_deformable_attn_pytorch
    found, expected = multi_scale_deformable_attn(value, *where), stock(value.float(), *where)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(output.sum(), value) for output in (found, expected)))


def test_shapes_that_would_read_out_of_bounds_are_refused():
    value, sizes, points, weights = attention_inputs()
    with pytest.raises(ValueError, match="don't fit levels"):
        multi_scale_deformable_attn(value, sizes * 2, points, weights)
    with pytest.raises(ValueError, match="must cover"):
        modulated_deform_conv2d(*conv_inputs(), padding=0)


def test_the_environment_chooses_among_the_back_ends_that_can_run(monkeypatch):
    for name, backend in (("pytorch", Backend.PYTORCH), ("mmcv", Backend.NUMBA)):
        monkeypatch.setenv("DAB_MM_BACKEND", name)
        assert choose_backend(torch.ones(1)) is backend
    monkeypatch.setenv("DAB_MM_BACKEND", "cuda")
    with pytest.raises(ValueError, match="one of numba, triton, mmcv, cudnn, pytorch, not 'cuda'"):
        choose_backend(torch.ones(1))


def attend_and_exit(tensors, expected):
    torch.set_num_threads(1)  # as a data loader's worker does
    sys.exit(not torch.equal(multi_scale_deformable_attn(*tensors), expected))


def test_kernel_survives_a_fork():
    tensors = attention_inputs()
    expected = multi_scale_deformable_attn(*tensors)
    child = multiprocessing.get_context("fork").Process(
        target=attend_and_exit, args=(tensors, expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


class OnFakeGpu(torch.Tensor):
    is_cuda, is_cpu = True, False


@pytest.fixture
def fake_operators(monkeypatch):
    """Compiled mmcv, whose two operators record their arguments and answer from plain PyTorch."""
    calls = []

    def attention(value, sizes, starts, points, weights, im2col_step):
        calls.append(((value, sizes, starts, points, weights), im2col_step))
        return mmcv_attention.multi_scale_deformable_attn_pytorch(value, sizes, points, weights)

    def conv(input, weight, bias, ones, offset, mask, output, columns, **settings):
        calls.append(((input, weight, bias, offset, mask), settings))
        output.copy_(torchvision_conv(input, offset, mask, weight, bias, 1, settings["pad_h"]))

    compiled = SimpleNamespace(
        get_compiling_cuda_version=lambda: "12.1",
        ms_deform_attn_forward=attention,
        modulated_deform_conv_forward=conv,
    )
    monkeypatch.setitem(sys.modules, "mmcv._ext", compiled)
    monkeypatch.setattr(mmcv_attention, "ext_module", compiled)
    monkeypatch.setattr(mmcv_conv, "ext_module", compiled)
    _chosen.cache_clear()
    yield calls
    _chosen.cache_clear()


@pytest.mark.parametrize("batch", [1, 6, 67, 96])
def test_cuda_attention_goes_to_mmcv(fake_operators, batch):
    value, sizes, points, weights = attention_inputs(batch=batch)
    points[0, 0, 0, 0, 0, 0] = torch.nan
    expected = multi_scale_deformable_attn(value, sizes, points, weights)
    assert not fake_operators
    scattered = value.transpose(1, 2).contiguous().transpose(1, 2).as_subclass(OnFakeGpu)
    output = multi_scale_deformable_attn(scattered, sizes, points, weights)
    ((tensors, im2col_step),) = fake_operators
    assert all(tensor.is_contiguous() for tensor in tensors) and tensors[3].isfinite().all()
    assert tensors[2].tolist() == [0, 20]
    assert batch % im2col_step == 0
    assert_close(output.as_subclass(torch.Tensor), expected, equal_nan=True)


def test_mmcvs_operators_refuse_a_second_derivative(fake_operators):
    value, *where = attention_inputs()
    value = value.as_subclass(OnFakeGpu).requires_grad_()
    output = multi_scale_deformable_attn(value, *where)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(output.sum(), value, create_graph=True)


def test_cuda_conv_goes_to_mmcv(fake_operators):
    input, *rest = conv_inputs()
    scattered = input.contiguous(memory_format=torch.channels_last).as_subclass(OnFakeGpu)
    output = modulated_deform_conv2d(scattered, *rest, padding=1)
    ((tensors, _),) = fake_operators
    assert all(tensor.is_contiguous() for tensor in tensors)
    expected = modulated_deform_conv2d(input, *rest, padding=1)
    assert_close(output.as_subclass(torch.Tensor), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(COMPILED_MMCV and torch.cuda.is_available(), reason="it may have the operators")
def test_neither_our_stand_in_nor_a_cpu_build_of_mmcv_is_chosen():
    assert choose_backend(torch.ones(1).as_subclass(OnFakeGpu)) in (Backend.TRITON, Backend.CUDNN)
