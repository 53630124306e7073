"""Drawing labelled boxes on BGR pictures."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from dab_mm.visualization.lettering import class_caption, lettering

Colour = Sequence[float]

_GOLDEN_RATIO = 0.618034  # as a step of hue, it keeps successive numbers far apart


def colour_of(number: int) -> Colour:
    return tuple(255 * part for part in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.7, 1))


def line_width(picture: np.ndarray) -> int:
    return max(1, round(min(picture.shape[:2]) / 400))


def as_pixels(coordinates: np.ndarray) -> list:
    return coordinates.clip(-1e5, 1e5).round().astype(int).tolist()


def draw_box(picture: np.ndarray, corners: np.ndarray, colour: Colour, text: str = "") -> None:
    left, top, right, bottom = as_pixels(corners)
    cv2.rectangle(picture, (left, top), (right, bottom), colour, line_width(picture))
    if text:
        draw_tag(picture, text, left, top, colour)


def draw_tag(
    picture: np.ndarray, text: str, x: int, y: int, colour: Colour, size: float | None = None
) -> None:
    """`text` on a patch of `colour` above the point, or as near as the picture allows.

    At a `size` of 1, the letters suit a line of one pixel. By default they suit the picture's.
    """
    size = size or line_width(picture)
    thickness = round(size)
    if not text.isascii():
        _draw_ink(picture, lettering(text, round(14 * size)), x, y, colour)
        return
    font = cv2.FONT_HERSHEY_SIMPLEX, 0.4 * size
    (width, height), _ = cv2.getTextSize(text, *font, thickness)
    x, y = max(min(x, picture.shape[1] - width - 4), 0), max(y, height + 5)
    cv2.rectangle(picture, (x, y - height - 5), (x + width + 4, y), colour, cv2.FILLED)
    cv2.putText(picture, text, (x + 2, y - 3), *font, (0, 0, 0), thickness, cv2.LINE_AA)


def _draw_ink(picture: np.ndarray, ink: np.ndarray, x: int, y: int, colour: Colour) -> None:
    ink = np.pad(ink, 2)
    height, width = ink.shape
    left, top = max(min(x, picture.shape[1] - width), 0), max(y - height, 0)
    patch = picture[top : top + height, left : left + width]
    patch[:] = (1 - ink[: patch.shape[0], : patch.shape[1], None] / 255) * colour


def draw_detections(
    image: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
) -> np.ndarray:
    picture = image.copy()
    for index in np.argsort(scores):  # the best on top
        label = labels[index]
        text = f"{class_caption(classes[label], label)} {scores[index]:.2f}"
        draw_box(picture, boxes[index], colour_of(label), text)
    return picture
