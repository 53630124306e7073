"""TransCenter's peaks, the letterbox and the boxes' embeddings in NumPy, against PyTorch's."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dab_mm.inference import appearance
from dab_mm.inference.centres import find_peaks
from dab_mm.inference.placement import letterbox
from dab_mm.inference.resizing import Resizing
from dab_mm.layers import cells

seeds, sides = st.integers(0, 2**16), st.integers(1, 12)


@given(seeds, sides, sides, st.integers(1, 30), st.sampled_from([0, 0.1, 0.6, 1]))
def test_peaks_are_the_best_cells_that_max_pooling_keeps(seed, height, width, limit, score_thr):
    logits = torch.tensor(np.random.default_rng(seed).integers(-6, 4, (2, height, width))).float()
    is_peak = (logits == F.max_pool2d(logits, 3, 1, 1)) & (logits.sigmoid() >= score_thr)
    best = logits[is_peak].sort(descending=True, stable=True).indices[:limit]

    peaks = find_peaks(logits.numpy(), limit, score_thr)
    assert_array_equal(np.c_[peaks.labels, peaks.cells[:, ::-1]], is_peak.nonzero()[best])
    assert_allclose(peaks.scores, logits[is_peak][best].sigmoid(), rtol=1e-6)


@given(seeds, sides, sides, st.integers(0, 4), st.sampled_from(["STRIPES", "CENTRE"]))
def test_embeddings_equal_those_by_grid_sample(seed, height, width, num_boxes, name):
    random, pattern = np.random.default_rng(seed), getattr(appearance, name)
    features = random.normal(size=(3, height, width)).astype(np.float32)
    corners = np.sort(random.uniform(-0.3, 1.3, (num_boxes, 2, 2)), 1).reshape(-1, 4)
    expected = cells.embed_boxes(torch.tensor(features[None]), torch.tensor(corners), pattern)
    assert_allclose(appearance.embed_boxes(features, corners, pattern), expected, atol=1e-5)


@given(st.integers(1, 90), st.integers(1, 90), st.booleans())
def test_a_letterbox_says_where_it_put_the_frame(height, width, centred):
    resizing = Resizing("Letterbox", (64, 40), centred=centred)
    boxed, placement = letterbox(np.full((height, width, 3), 255, np.uint8), resizing)
    y, x = boxed[..., 0].nonzero()
    white = np.array([[x.min(), y.min(), x.max() + 1, y.max() + 1]])
    assert boxed.shape == (40, 64, 3) and (np.ptp(x) == 63 or np.ptp(y) == 39)
    assert_allclose(placement.to_frame(white), [[0, 0, width, height]], atol=1e-4)
    assert_allclose(placement.to_input(np.array([[0, 0, width, height]])), white, atol=1e-4)
