"""3x3 convolution in a quarter of the multiplications (Lavin and Gray, arXiv 1509.09308).

Each 4x4 tile of the output comes from a 6x6 patch of the input. Patch and filter are transformed to
36 entries each, which multiply one by one. Summed over the channels, those are 36 matrix products.

C is the number of input channels, and D that of output channels. Inside the kernels, feature maps
are contiguous [B, H, W, channels], and a `patch` holds 36 vectors of `LANES` channels, row by row.
"""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from dab_mm.ops.cpu.blocks import LANES, multiply
from dab_mm.ops.cpu.jit import inlined, inlined_or_python, kernel
from dab_mm.ops.cpu.kernels import launch, partition, scratch
from dab_mm.ops.cpu.memory import empty, empty_map, pixels
from dab_mm.ops.cpu.products import product, transposed
from dab_mm.ops.cpu.vectors import CACHE_LINE, load, maximum, prefetch, store, zeros
from dab_mm.ops.cpu.winograd_transforms import (
    G,
    transform_filter,
    transform_input,
    transform_output,
    transform_output_gradient,
)

_TILES_PER_BLOCK = 48
_NARROW_CHANNELS, _NARROW_PIXELS = 64, 4096  # with fewer channels, it takes this many pixels to pay


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` supports these, and there are enough pixels to repay the transforms."""
    outputs, inputs = weight.shape[:2]
    is_3x3 = weight.shape[2:] == (3, 3)
    fills_vectors = outputs % LANES == 0 and inputs % LANES == 0
    min_pixels = _NARROW_PIXELS if inputs < _NARROW_CHANNELS else max(outputs, inputs)
    is_large = x.numel() // x.shape[1] >= min_pixels
    return x.dtype == torch.float32 and is_3x3 and fills_vectors and is_large


def convolve(x: Tensor, weight: Tensor, bias: Tensor, relu: bool, flip: bool = False) -> Tensor:
    """Convolve `x` [B, C, H, W] with `weight` [D, C, 3, 3], at a stride and a padding of 1.

    `bias` is [D], and `flip` mirrors the filters. Returns [B, D, H, W] with the channels last.
    """
    outputs, inputs = weight.shape[:2]
    if x.shape[1] != inputs or bias.shape != (outputs,):
        raise ValueError(
            f"a weight of shape {list(weight.shape)} doesn't fit the input or the bias"
        )
    filters = empty(x, outputs // LANES, 36, inputs, LANES)
    launch(_transform_filters, (weight, filters), flip, layout="A")
    y = empty_map(x, len(x), outputs, *x.shape[2:])
    launch(_convolve, (pixels(x).contiguous(), filters, bias.contiguous(), pixels(y)), relu)
    return y


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """The weight's gradient [D, C, 3, 3], from the output's [B, D, H, W] and `x` [B, C, H, W].

    These are the convolution's steps transposed, so the 36 products sum over the tiles.
    """
    outputs, inputs = grad.shape[1], x.shape[1]
    grad_entries = _transformed(grad, is_gradient=True)
    input_entries = _transformed(x, is_gradient=False)
    grad_filters = empty(x, 36, outputs, inputs)
    for entry in range(36):
        product(grad_entries[entry].T, input_entries[entry], out=grad_filters[entry])
    taps_to_entries = x.new_tensor(np.kron(G, G))  # [36, 9]
    grad_taps = product(taps_to_entries.T, grad_filters.flatten(1))
    return transposed(grad_taps).view(outputs, inputs, 3, 3)


def _transformed(x: Tensor, is_gradient: bool) -> Tensor:
    """The entries [36, tiles, channels] of an input or an output's gradient [B, channels, H, W]."""
    x = pixels(x).contiguous()
    num_tiles = _count_tiles(x)
    # The spare tile keeps the 36 matrices from competing for the same sets of the cache.
    entries = empty(x, 36, num_tiles + 1, x.shape[3])
    launch(_transform_map, (x, entries.flatten(1)), is_gradient)
    return entries[:, :num_tiles]


@kernel
def _transform_filters(arrays: tuple, flip: bool, thread: int, num_threads: int) -> None:
    """Fill `filters` [D / LANES, 36, C, LANES]. Each of its panels has `LANES` output channels."""
    weight, filters = arrays
    weight = weight[:, :, ::-1, ::-1] if flip else weight
    outputs, inputs = weight.shape[:2]
    taps = np.empty((3, 3, LANES), np.float32)
    half_done = np.empty((6, 3, LANES), np.float32)
    for task in range(*partition(outputs // LANES * inputs, thread, num_threads)):
        panel, channel = divmod(task, inputs)
        for lane in range(LANES):
            output_index, input_index = np.uint64(panel * LANES + lane), np.uint64(channel)
            for i in range(3):
                for j in range(3):
                    taps[i, j, lane] = weight[output_index, input_index, i, j]
        for j in range(3):
            transform_filter(taps, j * LANES, 3 * LANES, half_done, j * LANES, 3 * LANES)
        for i in range(6):
            offset = ((panel * 36 + 6 * i) * inputs + channel) * LANES
            transform_filter(half_done, 3 * i * LANES, LANES, filters, offset, inputs * LANES)


@kernel
def _convolve(arrays: tuple, relu: bool, thread: int, num_threads: int) -> None:
    x, filters, bias, y = arrays
    inputs = x.shape[3]
    entries = scratch(36, _TILES_PER_BLOCK * inputs)
    products = scratch(_TILES_PER_BLOCK, 36 * LANES)
    patch = products  # Its first row is free until the products are computed.
    first_tile, end_tile = partition(_count_tiles(x), thread, num_threads)
    for start in range(first_tile, end_tile, _TILES_PER_BLOCK):
        count = min(_TILES_PER_BLOCK, end_tile - start)
        for tile in range(count):
            for channel in range(0, inputs, LANES):
                _read_patch(x, start + tile, channel, patch)
                _transform_patch(patch, entries, tile * inputs + channel)
        for panel in range(len(filters)):
            for entry in range(36):
                # With these views' strides, `multiply` needs no compilation for another layout.
                a = as_strided(entries[entry], (count, inputs), (inputs * x.itemsize, x.itemsize))
                b = filters[panel, entry, :, :LANES]
                multiply(a, b, products[:count, entry * LANES : (entry + 1) * LANES])
            for tile in range(count):
                _write_tile(products[tile], bias, relu, y, start + tile, panel * LANES)


@kernel
def _transform_map(arrays: tuple, is_gradient: bool, thread: int, num_threads: int) -> None:
    x, entries = arrays
    channels = x.shape[3]
    patch = scratch(1, 36 * LANES)
    for tile in range(*partition(_count_tiles(x), thread, num_threads)):
        for channel in range(0, channels, LANES):
            _read_patch(x, tile, channel, patch)
            if is_gradient:
                _transform_tile_gradient(patch, entries, tile * channels + channel)
            else:
                _transform_patch(patch, entries, tile * channels + channel)


@inlined_or_python
def _tile_grid(x: Any) -> tuple[int, int]:
    """The rows and columns of tiles that cover an image."""
    return (x.shape[1] + 3) // 4, (x.shape[2] + 3) // 4


@inlined_or_python
def _count_tiles(x: Any) -> int:
    rows, columns = _tile_grid(x)
    return len(x) * rows * columns


@inlined
def _locate_tile(x: Any, tile: int) -> tuple[int, int, int]:
    """A tile's image, and its top and left in pixels."""
    rows, columns = _tile_grid(x)
    return tile // columns // rows, tile // columns % rows * 4, tile % columns * 4


@inlined
def _read_patch(x: Any, tile: int, channel: int, patch: Any) -> None:
    """Copy a tile and a border of one pixel to `patch`, with zeros outside the image."""
    _, height, width, channels = x.shape
    image, top, left = _locate_tile(x, tile)
    for i in range(6):
        for j in range(6):
            row, column = top + i - 1, left + j - 1
            offset = ((image * height + row) * width + column) * channels + channel
            is_inside = 0 <= row < height and 0 <= column < width
            if j >= 2:  # The next patch begins with this one's last two columns.
                _prefetch_vector(x, offset + 4 * channels)
            pixel = load(x, offset, LANES) if is_inside else zeros(LANES)
            store(patch, (6 * i + j) * LANES, pixel)


@inlined
def _transform_patch(patch: Any, entries: Any, offset: int) -> None:
    """Write the patch's 36 entries to the rows of `entries`, at the column `offset`."""
    step = entries.strides[0] // 4
    for j in range(6):
        transform_input(patch, j * LANES, 6 * LANES, patch, j * LANES, 6 * LANES)
    for i in range(6):
        transform_input(patch, 6 * i * LANES, LANES, entries, offset + 6 * i * step, step)


@inlined
def _transform_tile_gradient(patch: Any, entries: Any, offset: int) -> None:
    """The same for an output's gradient, of which only the tile inside the border is read."""
    step = entries.strides[0] // 4
    for j in range(1, 5):
        transform_output_gradient(patch, (6 + j) * LANES, 6 * LANES, patch, j * LANES, 6 * LANES)
    for i in range(6):
        start = (6 * i + 1) * LANES
        transform_output_gradient(patch, start, LANES, entries, offset + 6 * i * step, step)


@inlined
def _write_tile(products: Any, bias: Any, relu: bool, y: Any, tile: int, channel: int) -> None:
    """Turn a tile's 36 `products` into pixels, and write those that lie inside `y`."""
    _, height, width, channels = y.shape
    image, top, left = _locate_tile(y, tile)
    for j in range(6):
        transform_output(products, j * LANES, 6 * LANES)
    for i in range(min(4, height - top)):
        transform_output(products, 6 * i * LANES, LANES)
        for j in range(min(4, width - left)):
            pixel = load(products, (6 * i + j) * LANES, LANES) + load(bias, channel, LANES)
            offset = ((image * height + top + i) * width + left + j) * channels + channel
            _prefetch_vector(y, offset + 4 * channels)
            store(y, offset, maximum(pixel, zeros(LANES)) if relu else pixel)


@inlined
def _prefetch_vector(array: Any, offset: int) -> None:
    for line in range(0, LANES, CACHE_LINE):
        prefetch(array, offset + line)
