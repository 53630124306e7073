"""Trusting TransCenter's displacements as far as they have been right in this clip."""

import numpy as np

ERROR_MOMENTUM = 0.98
FIRST_ERROR = 0.01
ERROR_POWER = 4  # only a large miss loses a track
NO_FIT = 0.3


class DisplacementBlend:
    """Weighs the overlaps by motion and those by displacement by their running errors."""

    def __init__(self) -> None:
        self._errors = np.full(2, FIRST_ERROR)

    def of(self, by_motion: np.ndarray, by_displacement: np.ndarray) -> np.ndarray:
        """From two overlaps [N, M] to one. Motion carries a track through a crossing better, so
        displacements count only as far as they have beaten it, unless it finds a track no box.
        """
        trust = self._errors[0] / self._errors.sum()
        finds_box = (by_motion > NO_FIT).any(1, keepdims=True)
        shares = np.where(finds_box, max(2 * trust - 1, 0), trust)
        return by_motion + shares * (by_displacement - by_motion)

    def observe(self, by_motion: np.ndarray, by_displacement: np.ndarray) -> None:
        """Note the two overlaps [K] of the pairs that were matched."""
        if len(by_motion):
            misses = 1 - np.array([by_motion, by_displacement])
            errors = (misses**ERROR_POWER).mean(1) + np.finfo(float).eps
            self._errors += (1 - ERROR_MOMENTUM) * (errors - self._errors)
