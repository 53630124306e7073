"""The transforms of Winograd's F(4, 3) along one axis: the matrices G, Bᵀ, Aᵀ and A of the paper.

They evaluate polynomials at 0, ±P, ±Q and infinity, which round less than the paper's ±1 and ±2.
Each transform reads vectors of channels from `source`, at the flat offsets ``start + i * step``.
It writes to `target` in the same way, and the two may be the same array.
"""

from typing import Any

import numpy as np

from dab_mm.ops.cpu.blocks import LANES
from dab_mm.ops.cpu.jit import inlined, inlined_or_python
from dab_mm.ops.cpu.vectors import load, store

P, Q = 0.5**0.5, 2**0.5


@inlined_or_python
def _apply_g(g0: Any, g1: Any, g2: Any) -> tuple:
    even_p, odd_p = -2 / 3 * (g0 + P**2 * g2), -2 / 3 * P * g1
    even_q, odd_q = 1 / 6 * (g0 + Q**2 * g2), 1 / 6 * Q * g1
    return g0, even_p + odd_p, even_p - odd_p, even_q + odd_q, even_q - odd_q, g2


G = np.stack(_apply_g(*np.eye(3)))  # [6, 3]


@inlined
def transform_filter(
    source: Any, start: int, step: int, target: Any, target_start: int, target_step: int
) -> None:
    """Apply G, which turns three taps into six entries."""
    g0, g1, g2 = _load_three(source, start, step)
    _store_six(target, target_start, target_step, _apply_g(g0, g1, g2))


@inlined
def transform_input(
    source: Any, start: int, step: int, target: Any, target_start: int, target_step: int
) -> None:
    """Apply Bᵀ, which turns six pixels into six entries."""
    d0, d1, d2 = _load_three(source, start, step)
    d3, d4, d5 = _load_three(source, start + 3 * step, step)
    even_p, odd_p = d4 - Q**2 * d2, P * (d3 - Q**2 * d1)
    even_q, odd_q = d4 - P**2 * d2, Q * (d3 - P**2 * d1)
    at_zero = d0 - 2.5 * d2 + d4  # 2.5 is P² + Q².
    at_infinity = d1 - 2.5 * d3 + d5
    entries = at_zero, even_p + odd_p, even_p - odd_p, even_q + odd_q, even_q - odd_q, at_infinity
    _store_six(target, target_start, target_step, entries)


@inlined
def transform_output(array: Any, start: int, step: int) -> None:
    """Apply Aᵀ, which turns six entries into four pixels. They replace the first four entries."""
    m0, m1, m2 = _load_three(array, start, step)
    m3, m4, m5 = _load_three(array, start + 3 * step, step)
    even_p, odd_p = m1 + m2, m1 - m2
    even_q, odd_q = m3 + m4, m3 - m4
    store(array, start, m0 + even_p + even_q)
    store(array, start + step, P * odd_p + Q * odd_q)
    store(array, start + 2 * step, P**2 * even_p + Q**2 * even_q)
    store(array, start + 3 * step, P**3 * odd_p + Q**3 * odd_q + m5)


@inlined
def transform_output_gradient(
    source: Any, start: int, step: int, target: Any, target_start: int, target_step: int
) -> None:
    """Apply A, which turns the gradients of four pixels into those of six entries."""
    y0, y1, y2 = _load_three(source, start, step)
    y3 = load(source, start + 3 * step, LANES)
    even_p, odd_p = y0 + P**2 * y2, P * (y1 + P**2 * y3)
    even_q, odd_q = y0 + Q**2 * y2, Q * (y1 + Q**2 * y3)
    entries = y0, even_p + odd_p, even_p - odd_p, even_q + odd_q, even_q - odd_q, y3
    _store_six(target, target_start, target_step, entries)


@inlined
def _load_three(array: Any, start: int, step: int) -> tuple:
    return (
        load(array, start, LANES),
        load(array, start + step, LANES),
        load(array, start + 2 * step, LANES),
    )


@inlined
def _store_six(array: Any, start: int, step: int, vectors: tuple) -> None:
    for i in range(6):
        store(array, start + i * step, vectors[i])
