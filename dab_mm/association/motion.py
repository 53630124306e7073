"""Constant-velocity Kalman filters for many boxes at once.

A box is (cx, cy, w, h), and each of the four has a filter of its own. `states` are [N, 5, 4]: the
value, the velocity, and the three entries of their covariance matrix. Noise is relative to the
box's size, and time is in seconds.
"""

from functools import lru_cache

import numpy as np

VALUE, VELOCITY, VALUE_VARIANCE, COVARIANCE, VELOCITY_VARIANCE = range(5)

_MEASUREMENT_VARIANCE = np.array([0.03, 0.03, 0.05, 0.05]) ** 2
_INITIAL_VELOCITY_VARIANCE = np.array([1.0, 1.0, 0.0, 0.0])  # sizes have no velocity
_VALUE_PROCESS_NOISE = np.full(4, 0.003)  # variances gained in a second
_VELOCITY_PROCESS_NOISE = np.array([0.03, 0.03, 0.0, 0.0])


def initiate(boxes: np.ndarray) -> np.ndarray:
    """The states of new tracks, at rest at `boxes` [N, 4]."""
    states = np.zeros((len(boxes), 5, 4))
    states[:, VALUE] = boxes
    states[:, VALUE_VARIANCE] = _MEASUREMENT_VARIANCE
    states[:, VELOCITY_VARIANCE] = _INITIAL_VELOCITY_VARIANCE
    return states


def predict(states: np.ndarray, seconds: float) -> np.ndarray:
    """The `states` after so many `seconds`."""
    transition, process_noise = _step(seconds)
    return transition @ states + process_noise


@lru_cache(maxsize=8)
def _step(seconds: float) -> tuple[np.ndarray, np.ndarray]:
    transition = np.eye(5)
    transition[VALUE, VELOCITY] = transition[COVARIANCE, VELOCITY_VARIANCE] = seconds
    transition[VALUE_VARIANCE, COVARIANCE:] = 2 * seconds, seconds**2
    process_noise = np.zeros((5, 4))
    process_noise[VALUE_VARIANCE] = _VALUE_PROCESS_NOISE
    process_noise[VELOCITY_VARIANCE] = _VELOCITY_PROCESS_NOISE
    return transition, seconds * process_noise


def update(states: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The `states` corrected by the measured `boxes` [N, 4]."""
    value, _, variance, covariance, _ = states.swapaxes(0, 1)
    total_variance = variance + _MEASUREMENT_VARIANCE
    value_gain, velocity_gain = variance / total_variance, covariance / total_variance
    residuals = boxes - value
    changes = [
        value_gain * residuals,
        velocity_gain * residuals,
        -value_gain * variance,
        -value_gain * covariance,
        -velocity_gain * covariance,
    ]
    return states + np.array(changes).swapaxes(0, 1)
