"""The fast operators against PyTorch's plain ones, in float64."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dab_mm.layers import FFN
from dab_mm.ops import winograd
from dab_mm.ops.attention import attend
from dab_mm.ops.convolution import Geometry, fused_conv
from dab_mm.ops.linear import linear
from dab_mm.ops.memory import LARGE
from dab_mm.ops.onednn import fast_dtype

needs_onednn = pytest.mark.skipif(not fast_dtype(torch.zeros(1)), reason="needs an x86 CPU")


def assert_same_function(fast, plain, *tensors):
    """Equal outputs, with and without autograd, and equal gradients."""
    inputs = [tensor.clone().requires_grad_() for tensor in tensors]
    exact_inputs = [tensor.double().requires_grad_() for tensor in tensors]
    output, exact = fast(*inputs), plain(*exact_inputs)
    with torch.no_grad():
        untracked = fast(*[tensor.clone() for tensor in tensors])
    direction = torch.randn(output.shape)
    found = [untracked, output, *torch.autograd.grad(output, inputs, direction)]
    expected = [exact, exact, *torch.autograd.grad(exact, exact_inputs, direction.double())]
    for tensor, reference in zip(found, expected, strict=True):
        assert tensor.shape == reference.shape
        assert (tensor - reference).norm() <= 1e-5 * reference.norm() + 1e-6


@given(
    st.booleans(),
    st.integers(1, 400),
    st.sampled_from([1, 4, 100, 256]),
    st.sampled_from([2, 91, 96, 320]),
)
def test_linear(relu, rows, width, out_width):
    def plain(*tensors):
        return F.linear(*tensors).relu() if relu else F.linear(*tensors)

    x = torch.randn(2, width, rows).transpose(1, 2)
    tensors = x, torch.randn(out_width, width), torch.randn(out_width)
    assert_same_function(partial(linear, relu=relu), plain, *tensors)


@needs_onednn
@given(
    size=st.tuples(st.integers(1, 2), st.just(8), st.integers(1, 13), st.integers(1, 13)),
    kernel=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 2),
    relu=st.booleans(),
    with_shortcut=st.booleans(),
)
def test_convolution(size, kernel, stride, dilation, groups, relu, with_shortcut):
    x = torch.randn(size)
    geometry = Geometry((dilation * (kernel // 2),) * 2, (stride,) * 2, (dilation,) * 2, groups)
    weight, bias = torch.randn(12, x.shape[1] // groups, kernel, kernel), torch.randn(12)

    def plain(x, weight, bias, shortcut=0):
        y = F.conv2d(x, weight, bias, stride, geometry.padding, dilation, groups) + shortcut
        return y.relu() if relu else y

    def fast(x, weight, bias, shortcut=None):
        return fused_conv(x, weight, bias, geometry, relu, shortcut)

    x = x.contiguous(memory_format=torch.channels_last)
    shortcuts = [torch.randn_like(plain(x, weight, bias))] if with_shortcut else []
    assert_same_function(fast, plain, x, weight, bias, *shortcuts)


@needs_onednn
@given(
    size=st.tuples(st.integers(1, 3), st.integers(16, 45), st.integers(16, 45)),
    channels=st.tuples(*[st.sampled_from([64, 128])] * 2),
    threads=st.sampled_from([1, 2, 3]),
)
def test_winograd_convolution(size, channels, threads):
    x = torch.randn(size[0], channels[1], *size[1:]).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(*channels, 3, 3), torch.randn(channels[0])
    fast = partial(fused_conv, geometry=Geometry(*[(1, 1)] * 3, 1), shortcut=None)
    assert winograd.pays(x, weight)
    with patch("torch.get_num_threads", lambda: threads):
        assert_same_function(
            partial(fast, relu=False), partial(F.conv2d, padding=1), x, weight, bias
        )
    x[0, 0, 0, 0] = torch.nan
    plain = fast(x, weight, bias, relu=False)
    assert plain[0, :, :2, :2].isnan().all()
    torch.testing.assert_close(fast(x, weight, bias, relu=True), plain.relu(), equal_nan=True)


@needs_onednn
@pytest.mark.parametrize("with_shortcut", [False, True])
def test_results_so_large_that_they_are_made_in_parts(with_shortcut):
    x = torch.randn(2, 8, 131, 127).contiguous(memory_format=torch.channels_last)
    tensors = [x, torch.randn(160, 8, 1, 1), torch.randn(160)]
    tensors += [torch.randn_like(F.conv2d(*tensors))] * with_shortcut
    assert F.conv2d(*tensors[:3]).nbytes > LARGE

    def fast(x, weight, bias, shortcut=None):
        return fused_conv(x, weight, bias, Geometry((0, 0), (1, 1), (1, 1), 1), False, shortcut)

    assert_same_function(fast, lambda *t: sum(t[3:], F.conv2d(*t[:3])), *tensors)
    assert_same_function(linear, F.linear, x.movedim(1, 3), tensors[1].flatten(1), tensors[2])


@given(
    num_queries=st.sampled_from([1, 20, 350]),
    num_keys=st.sampled_from([9, 30, 450]),
    key_width=st.sampled_from([32, 64]),
    padded=st.booleans(),
)
def test_attention(num_queries, num_keys, key_width, padded):
    padding = (torch.rand(2, num_keys) < 0.4) & padded
    padding[:, 0] = False

    def plain(query, key, value):
        scores = torch.einsum("bqhc,bshc->bhqs", query, key) / key_width**0.5
        weights = scores.masked_fill(padding[:, None, None], -torch.inf).softmax(-1)
        return torch.einsum("bhqs,bshc->bqhc", weights, value).flatten(2)

    def fast(query, key, value):
        return attend(query, key, value, padding if padded else None, dropout=0.0)

    query, key = (torch.randn(2, count, 3, key_width) for count in (num_queries, num_keys))
    assert_same_function(fast, plain, query, key, torch.randn(2, num_keys, 3, 32))


def test_a_hidden_layers_dropout_keeps_and_scales_its_share():
    layer, x = FFN(8, 4000, ffn_drop=0.25).layers[0], torch.randn(5, 8)
    whole, dropped = layer.eval()(x), layer.train()(x)
    kept = dropped > 0
    assert kept.sum() / (whole > 0).sum() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(dropped, whole * kept / 0.75)
    gradients = (
        torch.autograd.grad(y.sum(), layer[0].weight) for y in (dropped, whole * kept / 0.75)
    )
    torch.testing.assert_close(*gradients)
