"""The transforms of Winograd's F(4, 3) along one axis.

They evaluate polynomials at 0, ±A, ±B and infinity: points that round less than the paper's ±1 and
±2. Each reads vectors that lie `step` apart from `at` on.
"""

from typing import Any

from dab_mm.ops.cpu.blocks import LANES
from dab_mm.ops.cpu.kernels import inlined
from dab_mm.ops.cpu.vectors import load, store

A, B = 0.5**0.5, 2**0.5
_POINTS = (-2 / 3, A), (-2 / 3, -A), (1 / 6, B), (1 / 6, -B)
TAPS = (1, 0, 0), *((c, c * p, c * p * p) for c, p in _POINTS), (0, 0, 1)  # `spread_taps`' matrix


@inlined
def spread_taps(source: Any, at: int, step: int, target: Any, to: int, to_step: int) -> None:
    u, v, w = _load_three(source, at, step)
    even_a, odd_a = -2 / 3 * (u + A**2 * w), -2 / 3 * A * v
    even_b, odd_b = 1 / 6 * (u + B**2 * w), 1 / 6 * B * v
    inner = even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b
    _store_six(target, to, to_step, (u, *inner, w))


@inlined
def spread_pixels(source: Any, at: int, step: int, target: Any, to: int, to_step: int) -> None:
    (p, q, r), (s, t, u) = _load_three(source, at, step), _load_three(source, at + 3 * step, step)
    even_a, odd_a = t - B**2 * r, A * (s - B**2 * q)
    even_b, odd_b = t - A**2 * r, B * (s - A**2 * q)
    inner = even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b
    _store_six(target, to, to_step, (p - 2.5 * r + t, *inner, q - 2.5 * s + u))  # A² + B² = 2.5


@inlined
def collect(array: Any, at: int, step: int) -> None:
    """Six entries give four outputs, in the places of the first four."""
    (p, q, r), (s, t, u) = _load_three(array, at, step), _load_three(array, at + 3 * step, step)
    store(array, at, p + (q + r) + (s + t))
    store(array, at + step, A * (q - r) + B * (s - t))
    store(array, at + 2 * step, A**2 * (q + r) + B**2 * (s + t))
    store(array, at + 3 * step, A**3 * (q - r) + B**3 * (s - t) + u)


@inlined
def distribute(source: Any, at: int, step: int, target: Any, to: int, to_step: int) -> None:
    """The transpose of `collect`."""
    (p, q, r), s = _load_three(source, at, step), load(source, at + 3 * step, LANES)
    even_a, odd_a = p + A**2 * r, A * (q + A**2 * s)
    even_b, odd_b = p + B**2 * r, B * (q + B**2 * s)
    inner = even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b
    _store_six(target, to, to_step, (p, *inner, s))


@inlined
def _load_three(array: Any, at: int, step: int) -> tuple:
    return load(array, at, LANES), load(array, at + step, LANES), load(array, at + 2 * step, LANES)


@inlined
def _store_six(array: Any, at: int, step: int, vectors: tuple) -> None:
    for index in range(6):
        store(array, at + index * step, vectors[index])
