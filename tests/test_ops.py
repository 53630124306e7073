"""The fast operators against PyTorch's plain ones, in float64."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dab_mm.layers import FFN
from dab_mm.ops.attention import attend
from dab_mm.ops.backends import Backend, choose_backend
from dab_mm.ops.cpu import support, winograd
from dab_mm.ops.cpu.convolution import fused_conv
from dab_mm.ops.cpu.convolution_methods import MIN_RECYCLED_BYTES, Geometry
from dab_mm.ops.cpu.dropout import keep_mask
from dab_mm.ops.cpu.products import product, supports_bfloat16
from dab_mm.ops.linear import Linear, hidden_layer, linear

needs_fast_path = pytest.mark.skipif(
    choose_backend(torch.zeros(1)) is not Backend.NUMBA, reason="needs an x86 CPU"
)


@pytest.fixture(autouse=True, scope="module")
def own_product_on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "USE_OWN_PRODUCT", True)
        yield


def linear_relu(x, weight, bias):
    layer = Linear(1, 1)
    layer._parameters.update(weight=weight, bias=bias)
    return hidden_layer(x, layer)


def eighths(*shape):
    """Random numbers whose sums are exact, so that rounding can't move one across ReLU's kink."""
    return (8 * torch.randn(shape)).round() / 8


@contextmanager
def on_threads(count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.get_num_threads", lambda: count)
        yield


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

    x = eighths(2, width, rows).transpose(1, 2)
    tensors = x, eighths(out_width, width), eighths(out_width)
    assert_same_function(linear_relu if relu else linear, plain, *tensors)


def matrix(rows, columns, layout):
    """Of small whole numbers, whose products are exact. What lies around it is NaN."""
    room = torch.full([2 * rows + 2, 2 * columns + 2], torch.nan)
    room = room.T.contiguous().T if layout == "by column" else room
    view = room[1:-1:2, 1:-1:2] if layout == "scattered" else room[1 : rows + 1, 1 : columns + 1]
    return view.random_(-3, 4)


@settings(max_examples=150)
@given(
    rows=st.integers(0, 40),
    depth=st.sampled_from([0, 1, 15, 16, 70, 513, 1100]),
    columns=st.sampled_from([5, 32, 64, 96, 256, 544]),
    layouts=st.tuples(*[st.sampled_from(["by row", "by column", "scattered"])] * 2),
    extras=st.tuples(*[st.booleans()] * 3),
    threads=st.sampled_from([1, 2, 3, 4, 12]),
)
def test_product_is_exact_and_stays_in_bounds(rows, depth, columns, layouts, extras, threads):
    a, b = matrix(rows, depth, layouts[0]), matrix(depth, columns, layouts[1])
    (with_bias, in_place, relu), bias = extras, matrix(columns, 1, "by row")[:, 0]
    room = torch.ones(rows + 2, columns)
    expected = a @ b + bias * with_bias + in_place
    with on_threads(threads):
        out = room[1:-1]
        found = product(a, b, bias if with_bias else None, out if in_place else None, relu, out)
    assert torch.equal(found, expected.relu() if relu else expected)
    assert (room[[0, -1]] == 1).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("shapes", [[(256, 128), (256,)], [(256, 256), (128,)]])
def test_a_linear_layer_that_doesnt_fit_is_refused(shapes, precision):
    with pytest.raises(RuntimeError), torch.autocast("cpu", enabled=precision == "bf16"):
        linear(torch.ones(500, 256), *map(torch.ones, shapes))


@pytest.mark.parametrize("inputs", [130, 2304])
def test_in_bfloat16_only_a_linear_layers_factors_are_rounded(inputs):
    x, weight, bias = torch.randn(2, 301, inputs), torch.randn(96, inputs), torch.randn(96)
    if not supports_bfloat16(x, weight, bias):
        pytest.skip("needs AVX-512's bfloat16, and no AMX")
    with torch.autocast("cpu"):
        found = linear_relu(x, weight, bias)
    expected = F.linear(x.bfloat16().double(), weight.bfloat16().double(), bias.double()).relu()
    assert (found - expected).norm() <= 1e-6 * expected.norm()


@needs_fast_path
@given(
    size=st.tuples(
        st.integers(1, 2), st.sampled_from([8, 32]), st.integers(1, 13), st.integers(1, 13)
    ),
    kernel=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 1, 2]),
    outputs=st.sampled_from([12, 96]),
    relu=st.booleans(),
    with_shortcut=st.booleans(),
)
def test_convolution(size, kernel, stride, dilation, groups, outputs, relu, with_shortcut):
    x = eighths(*size)
    geometry = Geometry((dilation * (kernel // 2),) * 2, (stride,) * 2, (dilation,) * 2, groups)
    weight, bias = eighths(outputs, x.shape[1] // groups, kernel, kernel), eighths(outputs)

    def plain(x, weight, bias, shortcut=0):
        y = F.conv2d(x, weight, bias, stride, geometry.padding, dilation, groups) + shortcut
        return y.relu() if relu else y

    def fast(x, weight, bias, shortcut=None):
        return fused_conv(x, weight, bias, geometry, relu, shortcut)

    x = x.contiguous(memory_format=torch.channels_last)
    shortcuts = [eighths(*plain(x, weight, bias).shape)] if with_shortcut else []
    assert_same_function(fast, plain, x, weight, bias, *shortcuts)


@needs_fast_path
@given(
    size=st.tuples(st.integers(1, 3), st.integers(16, 45), st.integers(16, 45)),
    channels=st.tuples(*[st.sampled_from([64, 128])] * 2),
    threads=st.sampled_from([1, 2, 3]),
)
def test_winograd_convolution(size, channels, threads):
    x = torch.randn(size[0], channels[1], *size[1:]).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(*channels, 3, 3), torch.randn(channels[0])
    fast = partial(fused_conv, geometry=Geometry(*[(1, 1)] * 3, 1), shortcut=None)
    assert winograd.is_faster(x, weight)
    with on_threads(threads):
        assert_same_function(
            partial(fast, relu=False), partial(F.conv2d, padding=1), x, weight, bias
        )
    x[0, 0, 0, 0] = torch.nan
    plain = fast(x, weight, bias, relu=False)
    assert plain[0, :, :2, :2].isnan().all()
    torch.testing.assert_close(fast(x, weight, bias, relu=True), plain.relu(), equal_nan=True)


@needs_fast_path
def test_a_large_convolution_on_recycled_memory():
    x = torch.randn(2, 8, 131, 127).contiguous(memory_format=torch.channels_last)
    tensors = [x, torch.randn(160, 8, 3, 3), torch.randn(160)]
    assert F.conv2d(*tensors).nbytes > MIN_RECYCLED_BYTES
    geometry = Geometry((0, 0), (1, 1), (1, 1), 1)
    assert_same_function(
        partial(fused_conv, geometry=geometry, relu=False, shortcut=None), F.conv2d, *tensors
    )


def plain_attention(query, key, value, left_out, factors=1):
    scores = torch.einsum("bqhc,bshc->bhqs", query, key) / query.shape[3] ** 0.5
    weights = scores.masked_fill(left_out, -torch.inf).softmax(-1) * factors
    return torch.einsum("bhqs,bshc->bqhc", weights, value).flatten(2)


@given(
    counts=st.tuples(st.sampled_from([1, 20, 107]), st.sampled_from([9, 64, 450])),
    widths=st.sampled_from([(32, 32), (64, 32), (96, 64), (24, 8)]),
    padded=st.booleans(),
    with_blocked=st.booleans(),
    threads=st.sampled_from([1, 2, 4, 7]),
)
def test_attention(counts, widths, padded, with_blocked, threads):
    padding = (torch.rand(2, counts[1]) < 0.4) & padded
    attn_mask = (torch.rand(counts) < 0.4) & with_blocked
    padding[:, 0] = attn_mask[:, 0] = False
    masks = dict(
        key_padding=padding if padded else None, attn_mask=attn_mask if with_blocked else None
    )
    query, key = (torch.randn(2, count, 3, widths[0]) for count in counts)
    with on_threads(threads):
        assert_same_function(
            partial(attend, dropout=0.0, **masks),
            partial(plain_attention, left_out=padding[:, None, None] | attn_mask),
            query,
            key,
            torch.randn(2, counts[1], 3, widths[1]),
        )


def test_attention_to_extreme_scores_padding_and_nan():
    query, key, value = 300 * torch.randn(1, 50, 1, 32), *torch.randn(2, 1, 70, 1, 32)
    padding = torch.arange(70)[None] >= 60
    value[padding] = 1e38
    query[0, 0, 0, 0] = torch.nan
    expected = plain_attention(query.double(), key.double(), value.double(), padding)
    found = attend(query, key, value, padding, 0.0)
    torch.testing.assert_close(found, expected.float(), rtol=0, atol=1e-3, equal_nan=True)


@needs_fast_path
def test_attentions_dropout():
    def fast(query, key, value):
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            return attend(query, key, value, None, dropout=0.25)

    # With equal scores, and a channel for each key, the output shows what was dropped.
    blank, channels = torch.zeros(2, 100, 3, 32), torch.eye(96)[:70, None].expand(2, 70, 3, 96)
    factors = 70 * fast(blank, blank[:, :70], channels).view(2, 100, 3, 96)[..., :70].transpose(
        1, 2
    )
    torch.testing.assert_close(factors, (factors > 0) / 0.75)
    assert factors.mean() == pytest.approx(1, abs=0.01)
    plain = partial(plain_attention, left_out=torch.tensor(False), factors=factors)
    assert_same_function(fast, plain, *(torch.randn(2, n, 3, 32) for n in (100, 70, 70)))


def test_attention_keeps_its_inputs_type():
    x = torch.randn(1, 9, 2, 32, dtype=torch.bfloat16)
    assert attend(x, x, x, None, 0.0).dtype == torch.bfloat16


@pytest.mark.parametrize("share", [1e-9, 0.1, 0.5, 1 - 1e-9])
def test_dropout_drops_its_share_of_each_column_independently(share):
    kept = keep_mask(torch.zeros(0), 20_001, 4, dropout=share)
    both = (kept[:, 0] & kept[:, 1]).float().mean()
    assert kept.float().mean(0).tolist() == pytest.approx([1 - share] * 4, abs=0.015)
    assert both == pytest.approx((1 - share) ** 2, abs=0.015)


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
