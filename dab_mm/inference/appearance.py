"""Where a feature map is sampled to tell what a box looks like.

A pattern [G, K, 2] has G groups of K points (x, y), as shares of a box. An embedding joins the mean
features of the groups. `dab_mm.layers.cells.embed_boxes` does the same on a map's own device.
"""

from collections.abc import Callable

import numpy as np

from dab_mm.inference.centres import Array, Shape

NUM_STRIPES = 2  # from a box's top to its bottom
_ROWS = (np.arange(4 * NUM_STRIPES) + 0.5) / (4 * NUM_STRIPES)
_COLUMNS = (0.2, 0.4, 0.6, 0.8)  # a box's edges show mostly background

STRIPES = np.array([(x, y) for y in _ROWS for x in _COLUMNS], np.float32).reshape(
    NUM_STRIPES, -1, 2
)
CENTRE = np.full((1, 1, 2), 0.5, np.float32)

Embed = Callable[[np.ndarray], np.ndarray]  # from corners [N, 4] in an image to embeddings [N, D]


def as_shares(corners: np.ndarray, shape: Shape) -> np.ndarray:
    """From `corners` [N, 4] in the pixels of an input of `shape`, to shares of its sides."""
    return corners / np.array([shape[1], shape[0]] * 2, np.float32)


def sample_points(corners: Array, pattern: Array) -> Array:
    """The points [N, G, K, 2] of the boxes at `corners` [N, 4]. Both are shares of the map."""
    if pattern.shape[1] > 1:  # spread them over the part of the box that is on the map
        corners = corners.clip(0, 1)
    starts, ends = corners[:, None, None, :2], corners[:, None, None, 2:]
    return (starts + pattern * (ends - starts)).clip(0, 1)


def embed_boxes(features: np.ndarray, corners: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """The embeddings [N, G * D] in `features` [D, h, w] of `corners` [N, 4], in shares of it."""
    means = sample_map(features, sample_points(corners, pattern)).mean(-1)
    return means.transpose(1, 2, 0).reshape(len(corners), len(pattern) * len(features))


def sample_map(features: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Bilinear samples [D, ...] at `points` [..., 2]. The features are zero outside the map."""
    depth, height, width = features.shape
    sides = np.array([width, height])
    positions = points * sides - 0.5
    samples = np.zeros((depth, *points.shape[:-1]), np.float32)
    for step in np.ndindex(2, 2):
        cells = np.floor(positions).astype(int) + step
        weights = ((1 - abs(positions - cells)) * (cells >= 0) * (cells < sides)).prod(-1)
        indices = cells @ (1, width)
        values = features.reshape(depth, -1).take(indices, axis=1, mode="clip")
        samples += weights.astype(np.float32) * values
    return samples
