"""Cutting a large image into overlapping tiles, and telling when it should be.

An image's size is (width, height). Limits and tiles turn with the image, as resizing does, so
theirs are (long side, short side).
"""

import math
from numbers import Integral

import numpy as np

from dab_mm.errors import InputError
from dab_mm.inference.resizing import Size, scaled

OVERLAP = 1 / 8  # of a tile's side, at least
MIN_SIDE, MAX_TILES = 32, 5000
MAX_EXTRA_SHRINKAGE = 2.5  # times that of the training images
# A model that doesn't state its training images' size is taken to have seen COCO's.
ASSUMED_IMAGE_SIZE, MAX_ASSUMED_SHRINKAGE = (640, 480), 2


def require_tile(tile: object) -> None:
    is_side = isinstance(tile, Integral) and int(tile) >= MIN_SIDE
    if not (is_side or tile is None or isinstance(tile, bool)):
        raise InputError(f"a tile's side must be a whole number from {MIN_SIDE}, not {tile!r}")


class Tiling:
    """The views in which a model searches an image.

    Args:
        tile: The side of a square tile. True is for tiles that show objects as large as training
            did, and False or None for no tiles.
        trained_size: The limits within which the model's own config resizes images, if it does.
        training_image_size: Of the usual training image before it was resized, if that is known.
        short_side: The short limit, if the user has changed it.
    """

    def __init__(
        self,
        tile: bool | int | None,
        trained_size: Size | None,
        training_image_size: Size | None,
        short_side: int | None,
    ) -> None:
        self._resizes = trained_size is not None
        limits = _long_first(trained_size or training_image_size or ASSUMED_IMAGE_SIZE)
        usual_size = _long_first(training_image_size or _assumed_image_size(limits))
        self._usual_shrinkage = max(1, _shrinkage(usual_size, limits))
        self.limits = scaled(limits, short_side / limits[1]) if short_side else limits
        self.tile_size: Size | None = None
        if tile:
            self.tile_size = usual_size if tile is True else (int(tile), int(tile))

    def windows(self, size: Size) -> np.ndarray:
        """The corners [V, 4] of any tiles, and last those of the whole image."""
        (width, height), whole = self._view_size(size), (0, 0, *size)
        if (width, height) == size:
            return np.array([whole])
        lefts, tops = _starts(size[0], width), _starts(size[1], height)
        if (count := len(lefts) * len(tops)) > MAX_TILES:
            raise InputError(
                f"tiles of {width}x{height} would cut an image of {size[0]}x{size[1]} into {count} "
                f"parts, and the limit is {MAX_TILES}. Give a larger side"
            )
        return np.array([(x, y, x + width, y + height) for y in tops for x in lefts] + [whole])

    def cuts(self, size: Size) -> bool:
        return self._view_size(size) != size

    def shrinks_too_far(self, size: Size) -> bool:
        """Whether the model sees even the tiles of such an image far smaller than it is used to."""
        shrinkage = _shrinkage(self._view_size(size), self.limits)
        return self._resizes and shrinkage > MAX_EXTRA_SHRINKAGE * self._usual_shrinkage

    def _view_size(self, size: Size) -> Size:
        if self.tile_size is None:
            return size
        width, height = self.tile_size if size[0] >= size[1] else self.tile_size[::-1]
        return min(width, size[0]), min(height, size[1])


def views_of(image: np.ndarray, windows: np.ndarray) -> list[np.ndarray]:
    """They share the image's memory."""
    return [image[top:bottom, left:right] for left, top, right, bottom in windows]


def _starts(length: int, side: int) -> list[int]:
    """The fewest tiles that cover `length` and overlap enough, evenly spread."""
    count = 1 + math.ceil((length - side) / (side * (1 - OVERLAP)))
    return np.linspace(0, length - side, count).round().astype(int).tolist()


def _assumed_image_size(limits: Size) -> Size:
    factor = MAX_ASSUMED_SHRINKAGE / _shrinkage(ASSUMED_IMAGE_SIZE, limits)
    return scaled(ASSUMED_IMAGE_SIZE, min(1, factor))


def _shrinkage(size: Size, limits: Size) -> float:
    return max(max(size) / limits[0], min(size) / limits[1])


def _long_first(size: Size) -> Size:
    return max(size), min(size)
