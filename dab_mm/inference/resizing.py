"""Resizing an image as a step of a test pipeline does. Sizes are (width, height)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image

Size = tuple[int, int]

_INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "cv2": {
        "nearest": cv2.INTER_NEAREST,
        "bilinear": cv2.INTER_LINEAR,
        "bicubic": cv2.INTER_CUBIC,
        "area": cv2.INTER_AREA,
        "lanczos": cv2.INTER_LANCZOS4,
    },
    "pillow": {member.name.lower(): member for member in Image.Resampling},
}
RESIZING_STEPS = ("Resize", "ResizeWithin", "Letterbox")


@dataclass(frozen=True)
class Resizing:
    """The settings of one of `RESIZING_STEPS`, under the names that they have in a config.

    Of a `Letterbox`, this is the resizing alone, without the canvas.
    """

    type: str = "Resize"
    scale: Size | None = None
    scale_factor: tuple[float, float] = (1.0, 1.0)  # used where there is no `scale`
    keep_ratio: bool = False
    interpolation: str = "bilinear"
    backend: str = "cv2"
    centred: bool = False  # of a `Letterbox`. Otherwise the image lies at its left edge.

    @classmethod
    def of(cls, step: dict[str, Any]) -> "Resizing":
        """From a step's config. Raises ValueError if it resizes in some other way."""
        names = cls.__dataclass_fields__
        settings = {name: step[name] for name in names if step.get(name) is not None}
        settings["type"] = step["type"].rpartition(".")[2]
        for name, kind in (("scale", int), ("scale_factor", float)):
            if name in settings:
                settings[name] = tuple(map(kind, np.broadcast_to(settings[name], 2)))
        return cls(**settings)

    def __post_init__(self) -> None:
        is_known = self.interpolation in _INTERPOLATIONS.get(self.backend, ())
        if not (is_known and self.type in RESIZING_STEPS):
            raise ValueError(f"{self.type} with {self.backend}'s {self.interpolation} is unknown")
        if not min(self.scale or self.scale_factor) > 0:
            raise ValueError(f"{self.type} has a size that isn't positive")

    def size_for(self, size: Size) -> Size:
        """The size that an image of `size` is given."""
        scale = self.scale or _rounded_up_from_half(size, self.scale_factor)
        if self.type == "Letterbox":
            return scaled(size, _factor_within(size, scale))
        if self.type == "ResizeWithin":
            scale = size_within(size, scale)
        if not self.keep_ratio:
            return scale
        factor = _factor_within(sorted(size), sorted(scale))
        return _rounded_up_from_half(size, (factor, factor))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self.to_size(image, self.size_for(size_of(image)))

    def to_size(self, image: np.ndarray, size: Size) -> np.ndarray:
        interpolation = _INTERPOLATIONS[self.backend][self.interpolation]
        if self.backend == "pillow":
            return np.asarray(Image.fromarray(image).resize(size, interpolation))
        return cv2.resize(image, size, interpolation=interpolation)


def size_of(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def size_within(size: Size, limits: Size) -> Size:
    """The largest size of the same shape that fits within `limits`."""
    factor = _factor_within(size, limits)
    return max(1, int(size[0] * factor)), max(1, int(size[1] * factor))


def scaled(size: Sequence[int], factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def _factor_within(size: Sequence[int], limits: Sequence[int]) -> float:
    return min(limits[0] / size[0], limits[1] / size[1])


def _rounded_up_from_half(size: Size, factors: tuple[float, float]) -> Size:
    """As mmcv rounds. Python's `round` would go to the even side."""
    return max(1, int(size[0] * factors[0] + 0.5)), max(1, int(size[1] * factors[1] + 0.5))
