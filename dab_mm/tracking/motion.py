"""Constant-velocity Kalman filters for many boxes at once.

A box is (cx, cy, w, h), and each of the four has a filter of its own. A state is [N, 5, 4]: value,
velocity, and their covariance. Noise is relative to the box's size, and time is in seconds.
"""

import numpy as np

VALUE, VELOCITY, VALUE_VARIANCE, COVARIANCE, VELOCITY_VARIANCE = range(5)

_MEASUREMENT_VARIANCE = np.array([0.03, 0.03, 0.05, 0.05]) ** 2
_FIRST_VELOCITY_VARIANCE = np.array([1.0, 1.0, 0.0, 0.0])  # sizes drift, but have no velocity
_VALUE_DRIFT = np.full(4, 0.003)  # variances gained in a second
_VELOCITY_DRIFT = np.array([0.03, 0.03, 0.0, 0.0])


def start(boxes: np.ndarray) -> np.ndarray:
    states = np.zeros((len(boxes), 5, 4))
    states[:, VALUE] = boxes
    states[:, VALUE_VARIANCE] = _MEASUREMENT_VARIANCE
    states[:, VELOCITY_VARIANCE] = _FIRST_VELOCITY_VARIANCE
    return states


def predict(states: np.ndarray, seconds: float) -> np.ndarray:
    transition = np.eye(5)
    transition[VALUE, VELOCITY] = transition[COVARIANCE, VELOCITY_VARIANCE] = seconds
    transition[VALUE_VARIANCE, COVARIANCE:] = 2 * seconds, seconds**2
    drift = np.zeros((5, 4))
    drift[VALUE_VARIANCE], drift[VELOCITY_VARIANCE] = _VALUE_DRIFT, _VELOCITY_DRIFT
    return transition @ states + seconds * drift


def correct(states: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    variance, covariance = states[:, VALUE_VARIANCE], states[:, COVARIANCE]
    value_gain = variance / (variance + _MEASUREMENT_VARIANCE)
    velocity_gain = covariance / (variance + _MEASUREMENT_VARIANCE)
    error = boxes - states[:, VALUE]
    corrected = states.copy()
    corrected[:, VALUE] += value_gain * error
    corrected[:, VELOCITY] += velocity_gain * error
    corrected[:, VALUE_VARIANCE] -= value_gain * variance
    corrected[:, COVARIANCE] -= value_gain * covariance
    corrected[:, VELOCITY_VARIANCE] -= velocity_gain * covariance
    return corrected
