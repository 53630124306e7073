"""Resizing and decoding in NumPy, against MMDetection's and PyTorch's."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torchvision.ops import batched_nms

from dab_mm.inference.decoding import Decoding, Placement, ScoredBoxes, nms
from dab_mm.inference.resizing import Resizing, size_of

sizes = st.tuples(st.integers(8, 90), st.integers(8, 90))
seeds = st.integers(0, 1000)
METHODS = [
    *(dict(interpolation=name) for name in ("nearest", "bilinear", "bicubic", "area", "lanczos")),
    *(dict(backend="pillow", interpolation=name) for name in ("bilinear", "box", "hamming")),
]


@pytest.mark.parametrize("kind", ["Resize", "dab_mm.ResizeWithin"])
@pytest.mark.parametrize("keep_ratio", [True, False])
@given(sizes, sizes | st.integers(8, 90) | st.floats(0.3, 3), st.sampled_from(METHODS))
def test_resizing_gives_the_pixels_of_the_pipeline(kind, keep_ratio, size, scale, method):
    is_factor = isinstance(scale, float)
    assume(kind == "Resize" or not is_factor)
    step = dict(type=kind, keep_ratio=keep_ratio, **method)
    step["scale_factor" if is_factor else "scale"] = scale
    image = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    expected = TRANSFORMS.build(step)(dict(img=image))["img"]
    np.testing.assert_array_equal(Resizing.of(step)(image), expected)
    assert Resizing.of(step).size_for(size) == size_of(expected)


@given(sizes, sizes)
def test_a_letterbox_has_the_size_of_the_pipeline(size, scale):
    step = dict(type="dab_mm.Letterbox", scale=scale)
    results = TRANSFORMS.build(step)(dict(img=np.zeros((*size[::-1], 3), np.uint8)))
    assert Resizing.of(step).size_for(size) == pytest.approx(
        np.multiply(results["scale_factor"], size)
    )


@pytest.mark.parametrize("use_sigmoid", [True, False])
@given(seeds, st.integers(1, 30), st.integers(2, 5), st.none() | st.integers(1, 200))
def test_decoding_is_pytorchs(use_sigmoid, seed, num_queries, num_logits, limit):
    torch.manual_seed(seed)
    logits, boxes = 2 * torch.randn(num_queries, num_logits), torch.rand(num_queries, 4)
    placement = Placement((200, 100), (200, 100), (2, 0.5))
    found = Decoding(use_sigmoid, limit)(logits.numpy(), boxes.numpy(), placement)

    if use_sigmoid:
        scores = logits.sigmoid().flatten()
        queries, labels = torch.cartesian_prod(*map(torch.arange, logits.shape)).T
    else:
        (scores, labels), queries = logits.softmax(1)[:, :-1].max(1), torch.arange(num_queries)
    best = scores.argsort(descending=True)[: limit or num_queries]
    corners = bbox_cxcywh_to_xyxy(boxes).clamp(0, 1) * torch.tensor([100, 200, 100, 200])
    np.testing.assert_allclose(found.scores, scores[best], rtol=1e-5)
    np.testing.assert_array_equal(found.labels, labels[best])
    np.testing.assert_allclose(found.boxes, corners[queries[best]], atol=1e-4)
    assert [column.dtype for column in found] == [np.float32, np.float32, np.int64]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("use_sigmoid", [True, False])
def test_extreme_logits_do_not_overflow(use_sigmoid):
    logits, boxes = np.float32([[900, -900], [-900, 900]]), np.full((2, 4), 0.5, np.float32)
    found = Decoding(use_sigmoid, 4)(logits, boxes, Placement((8, 8), (8, 8), (1, 1)))
    assert set(found.scores) == {0, 1}


@given(seeds, st.integers(0, 60), st.floats(0.05, 1))
def test_nms_is_torchvisions(seed, count, max_iou):
    torch.manual_seed(seed)
    starts, sides = 20 * torch.rand(count, 2), 30 * torch.rand(count, 2)
    sides[::7] = 0  # as a box outside the image has, once it is clipped
    boxes, labels = torch.cat([starts, starts + sides], 1), torch.randint(3, (count,))
    scores = torch.linspace(1, 0, count)
    kept = nms(ScoredBoxes(boxes.numpy(), scores.numpy(), labels.numpy()), max_iou)
    np.testing.assert_array_equal(kept.boxes, boxes[batched_nms(boxes, scores, labels, max_iou)])
