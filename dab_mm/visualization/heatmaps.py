"""Heatmaps over pictures."""

from typing import TYPE_CHECKING

import cv2
import numpy as np

from dab_mm.errors import InputError
from dab_mm.inference.centres import centres_of
from dab_mm.visualization.boxes import as_pixels, line_width

if TYPE_CHECKING:
    from dab_mm.association.frames import Frame

ARROW = (80, 255, 80)
ARROW_MIN_SCORE = 0.3


def explain_frame(image: np.ndarray, frame: "Frame") -> np.ndarray:
    """TransCenter's heatmap, and an arrow to each centre from where it was the frame before."""
    if frame.heatmap is None:
        raise InputError("only TransCenter has a heatmap and displacements to explain")
    picture = overlay_heatmap(image, frame.heatmap)
    for start, end in zip(*map(as_pixels, _arrows(frame)), strict=True):
        cv2.arrowedLine(picture, start, end, ARROW, line_width(picture) + 1, cv2.LINE_AA, 0, 0.3)
    return picture


def overlay_heatmap(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """`image` under a map of values from 0 to 1."""
    levels = cv2.resize((255 * heatmap).astype(np.uint8), image.shape[1::-1])
    return cv2.addWeighted(image, 0.4, cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), 0.8, 0)


def _arrows(frame: "Frame") -> tuple[np.ndarray, np.ndarray]:
    """Their starts and ends, [N, 2]. Version 1 points back from each peak."""
    if frame.displacements is not None:
        is_shown = frame.scores >= ARROW_MIN_SCORE
        centres = centres_of(frame.corners[is_shown])
        return centres + frame.displacements[is_shown], centres
    assert frame.previous_centres is not None and frame.track_displacements is not None
    shifts = np.reshape([*frame.track_displacements.values()], (-1, 2))
    return frame.previous_centres, frame.previous_centres + shifts
