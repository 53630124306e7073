"""Drawing objects' centres on a heatmap as Gaussians, as CenterNet does (arXiv 1904.07850)."""

import numpy as np


def gaussian_radii(box_sizes: np.ndarray) -> np.ndarray:
    """From `box_sizes` [N, 2] to whole radii [N]: CenterNet's formula, for an overlap of 0.7."""
    width, height = np.ceil(box_sizes, dtype=float).T
    root = np.sqrt(0.49 * (width + height) ** 2 + 0.84 * width * height)
    return np.floor(root - 0.7 * (width + height))


def draw_gaussians(
    centres: np.ndarray,
    box_sizes: np.ndarray,
    labels: np.ndarray,
    shape: tuple[int, int, int],
    stride: int = 1,
) -> np.ndarray:
    """A heatmap of `shape` (C, h, w) with a Gaussian for each box. Overlaps take the maximum.

    Args:
        centres: [N, 2], (x, y). They are rounded down.
        box_sizes: [N, 2], in the same unit.
        labels: [N], the channel of each Gaussian.
        stride: The heatmap has a cell at every `stride`-th position.
    """
    _, height, width = shape
    heatmap = np.zeros(shape, box_sizes.dtype)
    if not len(centres):
        return heatmap

    # A Gaussian is the product of one along x and one along y. These are [N, 2, window].
    radii = gaussian_radii(box_sizes)[:, None, None]
    half_window = int(radii.max()) // stride + 1
    positions = np.floor(centres).astype(int)[..., None]
    cells = positions // stride + np.arange(-half_window, half_window + 1)
    distances = cells * stride - positions
    is_inside = (abs(distances) <= radii) & (cells >= 0) & (cells < [[width], [height]])
    diameters = 2 * radii + 1
    profiles = is_inside * np.exp(-18 * (distances / diameters) ** 2)  # sigma is diameter / 6

    along_x, along_y = profiles.astype(heatmap.dtype).swapaxes(0, 1)
    values = along_y[:, :, None] * along_x[:, None]
    x, y = (cells * is_inside).swapaxes(0, 1)
    indices = (labels[:, None, None] * height + y[:, :, None]) * width + x[:, None]
    np.maximum.at(heatmap.reshape(-1), indices.ravel(), values.ravel())
    return heatmap
