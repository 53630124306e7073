"""How much an embedding says about which object a box shows. It is learned from the clip itself."""

import numpy as np

STATISTICS_MOMENTUM = 0.99
PRIOR_PAIRS = 4  # a few pairs can't show a small variance
STRENGTH = 0.5  # frames are not independent, and the distances are not quite Gaussian
MAX_EVIDENCE = 2.0
MIN_DISTANCE = 1e-6  # less is float32's rounding


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    squared_lengths = np.einsum("nd,nd->n", vectors, vectors)
    return vectors * (squared_lengths[:, None] + 1e-30) ** -0.5


class Appearance:
    """Fits a Gaussian each to the log distances within an object and to those between objects.

    So neither the features' scale nor their range of similarities matters, and features that tell
    nothing get no say.
    """

    def __init__(self) -> None:
        self._moments = np.zeros((2, 3))  # count, sum and sum of squares: within, then between

    @staticmethod
    def distances(embeddings: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The logarithms [N, M] of the cosine distances of unit vectors [N, D] and [M, D]."""
        return np.log(np.maximum(1 - embeddings @ others.T, MIN_DISTANCE), dtype=float)

    def observe(self, distances: np.ndarray) -> None:
        """`distances` [K, K] are from K tracks to their detections, in the same order."""
        if len(distances) < 2:
            return
        within = distances.diagonal()
        own = np.array([len(within), within.sum(), within @ within])
        every = np.array([distances.size, distances.sum(), np.vdot(distances, distances)])
        self._moments *= STATISTICS_MOMENTUM
        self._moments[0] += own
        self._moments[1] += (every - own) / (len(within) - 1)

    def weights(self, distances: np.ndarray) -> np.ndarray:
        """How many times as likely each of `distances` is within an object as between two."""
        count = self._moments[0, 0]
        if not count:  # nothing is known yet, but that nearer is better
            return np.exp(-STRENGTH * (distances - distances.min(initial=0)).clip(0, MAX_EVIDENCE))
        means = (self._moments[:, 1:] / count).tolist()
        (within, within_squared), (between, between_squared) = means
        variance = (within_squared - within**2 + between_squared - between**2) / 2
        slope = max(between - within, 0) / (variance + PRIOR_PAIRS / count)
        evidence = STRENGTH * slope * ((within + between) / 2 - distances)
        return np.exp(evidence.clip(-MAX_EVIDENCE, MAX_EVIDENCE))
