"""3x3 convolution in a quarter of the multiplications (Lavin and Gray, arXiv 1509.09308).

Each 4x4 tile of the output comes from a 6x6 patch. Transformed, patch and kernel multiply entry by
entry, so over the channels there are 36 matrix products. The transforms evaluate polynomials at 0,
±A, ±B and infinity: points that round less than the paper's ±1 and ±2.
"""

from typing import Any

import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

from dab_mm.ops.memory import empty, empty_map
from dab_mm.ops.vectors import inlined, kernel, launch, load, rectified, share, store, zeros

A, B = 0.5**0.5, 2**0.5
# A product's sums for six tiles and so many channels just fit the registers.
LANES = 64 if "+avx512f" in get_host_cpu_features() else 16
_TILES_AT_ONCE = 48


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` takes these, on enough pixels to repay transforming the kernel."""
    channels, kernel = weight.shape[:2], weight.shape[2:]
    fits = x.dtype == torch.float32 and kernel == (3, 3) and not any(n % 64 for n in channels)
    return fits and x.numel() // x.shape[1] >= 2 * max(channels)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
    """With a stride and a padding of 1, in float32, channels last."""
    outputs, inputs = weight.shape[:2]
    if x.shape[1] != inputs or bias.shape != (outputs,):
        raise ValueError(
            f"a weight of shape {list(weight.shape)} doesn't fit the input or the bias"
        )
    kernels = empty(x, outputs // LANES, 36, inputs, LANES)
    launch(_transform_kernels, (weight.permute(2, 3, 1, 0).contiguous(), kernels))
    y = empty_map(x, len(x), outputs, *x.shape[2:])
    pixels = x.permute(0, 2, 3, 1).contiguous(), y.permute(0, 2, 3, 1)
    launch(_convolve, (*pixels, kernels, bias.contiguous()), relu)
    return y


@kernel
def _transform_kernels(arrays: tuple, part: int, parts: int) -> None:
    weight, kernels = arrays
    inputs, outputs = weight.shape[2:]
    size, half_done = inputs * outputs, np.empty((6, 3, LANES), np.float32)
    for channel in range(*share(inputs, part, parts)):
        for panel in range(outputs // LANES):
            source, target = channel * outputs + panel * LANES, panel * 36 * inputs + channel
            for j in range(3):
                _spread_taps(weight, source + j * size, 3 * size, half_done, j * LANES, 3 * LANES)
            for i in range(6):
                at = (target + 6 * i * inputs) * LANES
                _spread_taps(half_done, 3 * i * LANES, LANES, kernels, at, inputs * LANES)


@kernel
def _convolve(arrays: tuple, relu: bool, part: int, parts: int) -> None:
    x, y, kernels, bias = arrays
    batch, height, width, inputs = x.shape
    rows, columns = (height + 3) // 4, (width + 3) // 4
    # The spare channels keep the 36 matrices out of each other's places in the cache.
    patches = _aligned(36 * (_TILES_AT_ONCE * inputs + 16)).reshape(36, -1)
    products = _aligned(_TILES_AT_ONCE * 37 * LANES).reshape(_TILES_AT_ONCE, -1)
    first, last = share(batch * rows * columns, part, parts)
    for start in range(first, last, _TILES_AT_ONCE):
        tiles = range(start, min(start + _TILES_AT_ONCE, last))
        places = [(t // columns // rows, t // columns % rows * 4, t % columns * 4) for t in tiles]
        for tile, place in enumerate(places):
            for channel in range(0, inputs, LANES):
                _read_patch(x, place, channel, products)
                _transform_patch(products, patches, tile * inputs + channel)
        for panel in range(len(kernels)):
            for entry in range(36):
                for tile in range(0, len(places), 6):
                    _multiply(patches[entry], kernels[panel, entry], products, tile, entry)
            for tile, place in enumerate(places):
                _write_tile(products[tile], bias, relu, y, place, panel * LANES)


@inlined
def _aligned(size: int) -> Any:
    array = np.zeros(size + 16, np.float32)
    return array[-np.intp(array.ctypes.data) % 64 // 4 :][:size]


@inlined
def _read_patch(x: Any, place: tuple, channel: int, patch: Any) -> None:
    (image, top, left), (_, height, width, channels) = place, x.shape
    for i in range(6):
        for j in range(6):
            row, column = top + i - 1, left + j - 1
            at = ((image * height + row) * width + column) * channels + channel
            inside = 0 <= row < height and 0 <= column < width
            store(patch, (6 * i + j) * LANES, load(x, at, LANES) if inside else zeros(LANES))


@inlined
def _transform_patch(patch: Any, patches: Any, at: int) -> None:
    step = patches.shape[1]
    for j in range(6):
        _spread_pixels(patch, j * LANES, 6 * LANES, patch, j * LANES, 6 * LANES)
    for i in range(6):
        _spread_pixels(patch, 6 * i * LANES, LANES, patches, at + 6 * i * step, step)


@inlined
def _multiply(patches: Any, kernels: Any, products: Any, tile: int, entry: int) -> None:
    """Six tiles' channels, by one entry's [inputs, LANES] `kernels`."""
    count = np.uint64(len(kernels))
    a = b = c = d = e = f = zeros(LANES)
    for channel in range(count):
        weights = load(kernels, channel * np.uint64(LANES), LANES)
        at = np.uint64(tile) * count + channel
        a += patches[at] * weights
        b += patches[at := at + count] * weights
        c += patches[at := at + count] * weights
        d += patches[at := at + count] * weights
        e += patches[at := at + count] * weights
        f += patches[at + count] * weights
    step = products.shape[1]
    _store_six(products, tile * step + entry * LANES, step, (a, b, c, d, e, f))


@inlined
def _write_tile(product: Any, bias: Any, relu: bool, y: Any, place: tuple, channel: int) -> None:
    (image, top, left), (_, height, width, channels) = place, y.shape
    for j in range(6):
        _collect(product, j * LANES, 6 * LANES)
    for i in range(min(4, height - top)):
        _collect(product, 6 * i * LANES, LANES)
        for j in range(min(4, width - left)):
            value = load(product, (6 * i + j) * LANES, LANES) + load(bias, channel, LANES)
            at = ((image * height + top + i) * width + left + j) * channels + channel
            store(y, at, rectified(value) if relu else value)


# The three transforms along one axis. Each reads vectors that lie `step` apart from `at` on.


@inlined
def _spread_taps(source: Any, at: int, step: int, target: Any, to: int, to_step: int) -> None:
    u, v, w = _load_three(source, at, step)
    even_a, odd_a = -2 / 3 * (u + A**2 * w), -2 / 3 * A * v
    even_b, odd_b = 1 / 6 * (u + B**2 * w), 1 / 6 * B * v
    inner = even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b
    _store_six(target, to, to_step, (u, *inner, w))


@inlined
def _spread_pixels(source: Any, at: int, step: int, target: Any, to: int, to_step: int) -> None:
    (p, q, r), (s, t, u) = _load_three(source, at, step), _load_three(source, at + 3 * step, step)
    even_a, odd_a = t - B**2 * r, A * (s - B**2 * q)
    even_b, odd_b = t - A**2 * r, B * (s - A**2 * q)
    inner = even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b
    _store_six(target, to, to_step, (p - 2.5 * r + t, *inner, q - 2.5 * s + u))  # A² + B² = 2.5


@inlined
def _collect(array: Any, at: int, step: int) -> None:
    """Six entries give four outputs, in the places of the first four."""
    (p, q, r), (s, t, u) = _load_three(array, at, step), _load_three(array, at + 3 * step, step)
    store(array, at, p + (q + r) + (s + t))
    store(array, at + step, A * (q - r) + B * (s - t))
    store(array, at + 2 * step, A**2 * (q + r) + B**2 * (s + t))
    store(array, at + 3 * step, A**3 * (q - r) + B**3 * (s - t) + u)


@inlined
def _load_three(array: Any, at: int, step: int) -> tuple:
    return load(array, at, LANES), load(array, at + step, LANES), load(array, at + 2 * step, LANES)


@inlined
def _store_six(array: Any, at: int, step: int, vectors: tuple) -> None:
    for index in range(6):
        store(array, at + index * step, vectors[index])
