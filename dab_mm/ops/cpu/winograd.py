"""3x3 convolution in a quarter of the multiplications (Lavin and Gray, arXiv 1509.09308).

Each 4x4 tile of the output comes from a 6x6 patch. Transformed, patch and kernel multiply entry by
entry, so over the channels there are 36 matrix products.
"""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from dab_mm.ops.cpu.blocks import LANES, LINE, multiply
from dab_mm.ops.cpu.kernels import inlined, kernel, launch, scratch, share
from dab_mm.ops.cpu.memory import empty, empty_map, pixels
from dab_mm.ops.cpu.products import product, transposed
from dab_mm.ops.cpu.vectors import load, prefetch, rectified, store, zeros
from dab_mm.ops.cpu.winograd_transforms import TAPS, collect, distribute, spread_pixels, spread_taps

_TILES_AT_ONCE = 48


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` takes these, on enough pixels to repay transforming the kernel."""
    channels, kernel = weight.shape[:2], weight.shape[2:]
    fits = x.dtype == torch.float32 and kernel == (3, 3) and not any(n % 64 for n in channels)
    return fits and x.numel() // x.shape[1] >= max(channels)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, relu: bool, flip: bool = False) -> Tensor:
    """With a stride and a padding of 1, in float32, channels last. `flip` mirrors the kernel."""
    outputs, inputs = weight.shape[:2]
    if x.shape[1] != inputs or bias.shape != (outputs,):
        raise ValueError(
            f"a weight of shape {list(weight.shape)} doesn't fit the input or the bias"
        )
    kernels = empty(x, outputs // LANES, 36, inputs, LANES)
    launch(_transform_kernels, (weight, kernels), flip, layout="A")
    y = empty_map(x, len(x), outputs, *x.shape[2:])
    launch(_convolve, (pixels(x).contiguous(), pixels(y), kernels, bias.contiguous()), relu)
    return y


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """The convolution's steps, transposed and in reverse: the 36 products sum over the tiles."""
    tiles = len(x) * -(-x.shape[2] // 4) * -(-x.shape[3] // 4)
    # The spare tile keeps the 36 matrices out of each other's places in the cache.
    grads, patches = (empty(x, 36, tiles + 1, t.shape[1]) for t in (grad, x))
    launch(_transform_map, (pixels(grad).contiguous(), grads.flatten(1)), True)
    launch(_transform_map, (pixels(x).contiguous(), patches.flatten(1)), False)
    kernels = empty(x, 36, grad.shape[1], x.shape[1])
    for entry in range(36):
        product(grads[entry, :tiles].T, patches[entry, :tiles], out=kernels[entry])
    spread = x.new_tensor(TAPS)
    taps = product(torch.kron(spread, spread).T, kernels.flatten(1))
    return transposed(taps).view(*kernels.shape[1:], 3, 3)


@kernel
def _transform_kernels(arrays: tuple, flip: bool, part: int, parts: int) -> None:
    weight, kernels = arrays
    weight = weight[:, :, ::-1, ::-1] if flip else weight
    outputs, inputs = weight.shape[:2]
    taps, half_done = np.empty((3, 3, LANES), np.float32), np.empty((6, 3, LANES), np.float32)
    for task in range(*share(outputs // LANES * inputs, part, parts)):
        panel, channel = divmod(task, inputs)
        for lane in range(LANES):
            pair = np.uint64(panel * LANES + lane), np.uint64(channel)
            for i in range(3):
                for j in range(3):
                    taps[i, j, lane] = weight[pair[0], pair[1], i, j]
        for j in range(3):
            spread_taps(taps, j * LANES, 3 * LANES, half_done, j * LANES, 3 * LANES)
        for i in range(6):
            at = ((panel * 36 + 6 * i) * inputs + channel) * LANES
            spread_taps(half_done, 3 * i * LANES, LANES, kernels, at, inputs * LANES)


@kernel
def _convolve(arrays: tuple, relu: bool, part: int, parts: int) -> None:
    x, y, kernels, bias = arrays
    inputs = x.shape[3]
    patches, products = scratch(36, _TILES_AT_ONCE * inputs), scratch(_TILES_AT_ONCE, 36 * LANES)
    first, last = share(_tiles(x), part, parts)
    for start in range(first, last, _TILES_AT_ONCE):
        count = min(_TILES_AT_ONCE, last - start)
        for tile in range(count):
            for channel in range(0, inputs, LANES):
                _read_patch(x, start + tile, channel, products)
                _transform_patch(products, patches, tile * inputs + channel)
        for panel in range(len(kernels)):
            for entry in range(36):
                rows = as_strided(patches[entry], (count, inputs), (4 * inputs, 4))
                sums = products[:count, entry * LANES : (entry + 1) * LANES]
                multiply(rows, kernels[panel, entry, :, :LANES], sums)
            for tile in range(count):
                _write_tile(products[tile], bias, relu, y, start + tile, panel * LANES)


@kernel
def _transform_map(arrays: tuple, is_gradient: bool, part: int, parts: int) -> None:
    x, transformed = arrays
    channels, patch = x.shape[3], scratch(1, 36 * LANES)
    for tile in range(*share(_tiles(x), part, parts)):
        for channel in range(0, channels, LANES):
            _read_patch(x, tile, channel, patch)
            if is_gradient:
                _transform_gradient(patch, transformed, tile * channels + channel)
            else:
                _transform_patch(patch, transformed, tile * channels + channel)


@inlined
def _tiles(x: Any) -> int:
    return len(x) * ((x.shape[1] + 3) // 4) * ((x.shape[2] + 3) // 4)


@inlined
def _place(x: Any, tile: int) -> tuple[int, int, int]:
    """Its image, top and left."""
    rows, columns = (x.shape[1] + 3) // 4, (x.shape[2] + 3) // 4
    return tile // columns // rows, tile // columns % rows * 4, tile % columns * 4


@inlined
def _read_patch(x: Any, tile: int, channel: int, patch: Any) -> None:
    (image, top, left), (_, height, width, channels) = _place(x, tile), x.shape
    for i in range(6):
        for j in range(6):
            row, column = top + i - 1, left + j - 1
            at = ((image * height + row) * width + column) * channels + channel
            inside = 0 <= row < height and 0 <= column < width
            if j >= 2:
                _fetch(x, at + 4 * channels)  # for the next tile
            store(patch, (6 * i + j) * LANES, load(x, at, LANES) if inside else zeros(LANES))


@inlined
def _transform_patch(patch: Any, patches: Any, at: int) -> None:
    step = patches.strides[0] // 4
    for j in range(6):
        spread_pixels(patch, j * LANES, 6 * LANES, patch, j * LANES, 6 * LANES)
    for i in range(6):
        spread_pixels(patch, 6 * i * LANES, LANES, patches, at + 6 * i * step, step)


@inlined
def _transform_gradient(patch: Any, patches: Any, at: int) -> None:
    """Of the tile in the patch's middle."""
    step = patches.strides[0] // 4
    for j in range(1, 5):
        distribute(patch, (6 + j) * LANES, 6 * LANES, patch, j * LANES, 6 * LANES)
    for i in range(6):
        distribute(patch, (6 * i + 1) * LANES, LANES, patches, at + 6 * i * step, step)


@inlined
def _write_tile(sums: Any, bias: Any, relu: bool, y: Any, tile: int, channel: int) -> None:
    (image, top, left), (_, height, width, channels) = _place(y, tile), y.shape
    for j in range(6):
        collect(sums, j * LANES, 6 * LANES)
    for i in range(min(4, height - top)):
        collect(sums, 6 * i * LANES, LANES)
        for j in range(min(4, width - left)):
            value = load(sums, (6 * i + j) * LANES, LANES) + load(bias, channel, LANES)
            at = ((image * height + top + i) * width + left + j) * channels + channel
            _fetch(y, at + 4 * channels)
            store(y, at, rectified(value) if relu else value)


@inlined
def _fetch(array: Any, at: int) -> None:
    for line in range(0, LANES, LINE):
        prefetch(array, at + line)
