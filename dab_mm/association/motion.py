"""Constant-velocity Kalman filters for many boxes at once.

A box is (cx, cy, w, h), and each of the four has a filter of its own. `states` are [N, 5, 4]: the
value, the velocity, and the three entries of their covariance matrix. Noise is relative to the
box's size, and time is in seconds.
"""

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
    transition = np.eye(5)
    transition[VALUE, VELOCITY] = transition[COVARIANCE, VELOCITY_VARIANCE] = seconds
    transition[VALUE_VARIANCE, COVARIANCE:] = 2 * seconds, seconds**2
    process_noise = np.zeros((5, 4))
    process_noise[VALUE_VARIANCE] = _VALUE_PROCESS_NOISE
    process_noise[VELOCITY_VARIANCE] = _VELOCITY_PROCESS_NOISE
    return transition @ states + seconds * process_noise


def update(states: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The `states` corrected by the measured `boxes` [N, 4]."""
    variance, covariance = states[:, VALUE_VARIANCE], states[:, COVARIANCE]
    value_gain = variance / (variance + _MEASUREMENT_VARIANCE)
    velocity_gain = covariance / (variance + _MEASUREMENT_VARIANCE)
    residuals = boxes - states[:, VALUE]
    updated = states.copy()
    updated[:, VALUE] += value_gain * residuals
    updated[:, VELOCITY] += velocity_gain * residuals
    updated[:, VALUE_VARIANCE] -= value_gain * variance
    updated[:, COVARIANCE] -= value_gain * covariance
    updated[:, VELOCITY_VARIANCE] -= velocity_gain * covariance
    return updated
