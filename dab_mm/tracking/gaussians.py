"""Drawing objects' centres on a heatmap as Gaussians, as CenterNet does (arXiv 1904.07850)."""

import torch
from torch import Tensor


def gaussian_radii(box_sizes: Tensor) -> Tensor:
    """From `box_sizes` [N, 2] to whole radii [N]: CenterNet's formula, for an overlap of 0.7."""
    width, height = box_sizes.ceil().double().unbind(1)
    root = (0.49 * (width + height) ** 2 + 0.84 * width * height).sqrt()
    return (root - 0.7 * (width + height)).floor().to(box_sizes.dtype)


def draw_gaussians(
    centres: Tensor, box_sizes: Tensor, labels: Tensor, shape: tuple[int, int, int], stride: int = 1
) -> Tensor:
    """A heatmap of `shape` (C, h, w) with a Gaussian for each box. Overlaps take the maximum.

    Args:
        centres: [N, 2], integer (x, y).
        box_sizes: [N, 2], in the same unit.
        labels: [N], the channel of each Gaussian.
        stride: The heatmap has a cell at every `stride`-th position.
    """
    _, height, width = shape
    heatmap = box_sizes.new_zeros(shape)
    if not len(centres):
        return heatmap

    # A Gaussian is the product of one along x and one along y. These are [N, 2, window].
    radii = gaussian_radii(box_sizes)[:, None, None]
    half_window = int(radii.max()) // stride + 1
    window = torch.arange(-half_window, half_window + 1)
    cells = centres[..., None] // stride + window
    distances = cells * stride - centres[..., None]
    limits = torch.tensor([[width], [height]])
    is_inside = (distances.abs() <= radii) & (cells >= 0) & (cells < limits)
    diameters = 2 * radii + 1
    profiles = is_inside * (-18 * (distances / diameters) ** 2).exp()  # sigma is diameter / 6

    along_x, along_y = profiles.unbind(1)
    values = along_y[:, :, None] * along_x[:, None]
    x, y = (cells * is_inside).unbind(1)
    indices = (labels[:, None, None] * height + y[:, :, None]) * width + x[:, None]
    heatmap = heatmap.view(-1).scatter_reduce(0, indices.flatten(), values.flatten(), "amax")
    return heatmap.view(shape)
