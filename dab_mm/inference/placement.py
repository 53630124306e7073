"""Where a frame lies in a network's input, and the letterbox that puts it there."""

from typing import NamedTuple

import numpy as np

from dab_mm.inference.resizing import Resizing, size_of


class FramePlacement(NamedTuple):
    """It moves points [N, 2] and corners [N, 4] between the frame's pixels and the input's."""

    scale: tuple[float, float]  # along x and y
    box: tuple[int, int, int, int]  # the frame's corners in the input

    def to_input(self, points: np.ndarray) -> np.ndarray:
        scale, origin = np.array([self.scale, self.box[:2]], np.float32)
        return (points.reshape(-1, 2) * scale + origin).reshape(points.shape)

    def to_frame(self, points: np.ndarray) -> np.ndarray:
        scale, origin = np.array([self.scale, self.box[:2]], np.float32)
        return ((points.reshape(-1, 2) - origin) / scale).reshape(points.shape)

    def content_box(self, canvas: tuple[int, int]) -> tuple[int, int, int, int]:
        """The part of `box` that lies on a canvas of this width and height."""
        return tuple(np.clip(self.box, 0, np.tile(canvas, 2)).tolist())


def letterbox(
    image: np.ndarray, resizing: Resizing, view: float = 1.0, shift: np.ndarray | float = 0.0
) -> tuple[np.ndarray, FramePlacement]:
    """`image` [H, W, 3] fitted into a black canvas, whose size is the `resizing`'s scale.

    Args:
        view: The canvas shows so many times as much of each side.
        shift: It shows a part that lies so many of its pixels further along x and y.
    """
    canvas = resizing.scale or size_of(image)
    size, sides = np.array(size_of(image)), np.array(canvas)
    fitted = size * (sides / size).min()
    corner = np.array([0, (sides[1] - fitted[1]) / 2])
    if resizing.centred:
        corner = (sides - fitted.round()) // 2
    corner = ((corner - shift - sides / 2) / view + sides / 2).round().astype(int)
    new_size = (fitted / view).round().astype(int).clip(min=1)
    corner = corner.clip(-(new_size // 2), sides - (new_size + 1) // 2)  # stay in sight
    box = np.concatenate([corner, corner + new_size])
    placement = FramePlacement(tuple((new_size / size).tolist()), tuple(box.tolist()))

    resized = resizing.to_size(image, tuple(new_size.tolist()))
    left, top, right, bottom = placement.content_box(canvas)
    visible = resized[top - corner[1] :, left - corner[0] :][: bottom - top, : right - left]
    boxed = np.zeros((*canvas[::-1], 3), resized.dtype)
    boxed[top:bottom, left:right] = visible
    return boxed, placement
