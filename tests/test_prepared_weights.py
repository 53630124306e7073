"""Weights that are folded and packed once give the plain results, and never go stale."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import randomised
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.models import ResNet as StockResNet
from torch import nn
from torch.testing import assert_close

import dab_mm
from dab_mm.layers import ResNet
from dab_mm.ops.backends import HAS_BFLOAT16, Backend, choose_backend
from dab_mm.ops.cpu import support
from dab_mm.ops.cuda.resnet import resnet_features
from dab_mm.ops.folding import scale_and_shift
from dab_mm.ops.linear import linear
from dab_mm.ops.prepared import inference_with, prepared

needs_fast_path = pytest.mark.skipif(
    choose_backend(torch.zeros(1)) is not Backend.NUMBA, reason="needs an x86 CPU"
)
SHAPES = st.tuples(st.integers(1, 2), st.just(3), st.integers(16, 80), st.integers(16, 80))


@pytest.fixture(scope="module")
def resnet():
    model = randomised(ResNet(50, base_channels=32, stage_blocks=(2, 1, 1, 1)))
    model.eval()
    return model


@needs_fast_path
@pytest.mark.parametrize("way", ["our product", "oneDNN", "CUDA's form"])
@settings(max_examples=3)
@given(shapes=st.lists(SHAPES, min_size=2, max_size=2))
def test_a_resnet_is_right_while_shapes_repeat_and_change(resnet, way, shapes):
    cache = {}
    with pytest.MonkeyPatch.context() as patch, inference_with(cache):
        patch.setattr(support, "USE_OWN_PRODUCT", way == "our product")
        for shape in [shapes[0], *shapes, shapes[0]]:
            x = torch.randn(shape)
            found = resnet_features(x, resnet) if way == "CUDA's form" else resnet(x)
            assert_close(found, StockResNet.forward(resnet, x), rtol=1e-4, atol=1e-4)
    num_convolutions = sum(isinstance(part, nn.Conv2d) for part in resnet.modules())
    num_norms = 1 if way == "CUDA's form" else num_convolutions  # it keeps them all together
    assert len(cache) == num_convolutions + num_norms


@needs_fast_path
def test_each_view_of_a_weight_is_kept_apart_and_a_computed_one_not_at_all(monkeypatch):
    monkeypatch.setattr(support, "USE_OWN_PRODUCT", True)
    weight, x, cache = nn.Parameter(torch.randn(512, 256)), torch.randn(100, 256), {}
    with inference_with(cache):
        for factor in 1, 2:
            for matrix in *weight.chunk(2), weight[:256].T, factor * weight:
                assert_close(linear(x, matrix), F.linear(x, matrix), rtol=1e-4, atol=1e-4)
    assert len(cache) == 3


@needs_fast_path
@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs a CPU with bfloat16")
def test_bfloat16_gives_the_same_results_with_prepared_weights(resnet, monkeypatch):
    monkeypatch.setattr(support, "USE_OWN_PRODUCT", True)
    images, tokens = torch.randn(1, 3, 48, 64), torch.randn(100, 256)
    weight, cache = nn.Parameter(torch.randn(512, 256)), {}

    def outputs(cache):
        with inference_with(cache), torch.autocast("cpu", torch.bfloat16):
            return [output.float() for output in (*resnet(images), linear(tokens, weight))]

    for _ in range(2):  # the second call reuses them
        for found, expected in zip(outputs(cache), outputs(None), strict=True):
            assert (found - expected).norm() < 0.02 * expected.norm()
    assert cache


def test_a_weight_is_prepared_once_for_a_form_and_only_in_inference():
    weight, cache = nn.Parameter(torch.ones(1)), {}
    with inference_with(cache):
        first = prepared(weight, "a", object)
        assert prepared(weight, "a", object) is first
        with torch.enable_grad():
            assert prepared(weight, "a", object) is not first
    assert prepared(weight, "a", object) is not first
    with inference_with(cache):
        assert prepared(weight, "a", object) is first
        assert prepared(weight, "b", object) is not first


@needs_fast_path
@pytest.mark.parametrize("kind", [dab_mm.Detector, dab_mm.Tracker])
def test_weights_are_folded_once_until_the_model_is_taken(kind, checkpoints, monkeypatch):
    folds = []
    monkeypatch.setattr(
        "dab_mm.ops.cpu.resnet.scale_and_shift",
        lambda *norm: folds.append(norm) or scale_and_shift(*norm),
    )
    image = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    finder = kind(checkpoints("dab_detr_r50"), score_thr=0.0)
    find = getattr(finder, "update", finder)
    before, num_norms = find(image), len(folds)
    assert np.array_equal(find(image).scores, before.scores)
    assert len(folds) == num_norms > 0

    model = finder.model
    find(image)
    model.backbone.conv1.weight.data.neg_()  # which no version counter sees
    assert find(image).scores.max() != pytest.approx(before.scores.max(), rel=1e-4)
