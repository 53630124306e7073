"""The tracks of the default association, as a table, and how they change from frame to frame."""

from dataclasses import dataclass

import numpy as np

from dab_mm.association import motion
from dab_mm.association.appearance import unit_vectors
from dab_mm.association.detections import Detections

TENTATIVE = 0  # the id of a track that is not confirmed yet
EMBEDDING_MOMENTUM = 0.9


@dataclass
class Tracks:
    """A row for each tentative, active or lost track."""

    ids: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    label_leads: np.ndarray  # [N]: how many more frames were for the label than against it
    last_boxes: np.ndarray  # [N, 4]: of the last detection that was matched
    states: np.ndarray  # [N, 5, 4]: of the Kalman filters
    embeddings: np.ndarray  # [N, D]: unit vectors; D is 0 without appearance
    score_sums: np.ndarray  # [N]: of the confident detections
    frames_seen: np.ndarray  # [N]: with a confident detection
    frames_lost: np.ndarray  # [N]: 0 for an active track

    @classmethod
    def starting_at(cls, detections: Detections, columns: np.ndarray) -> "Tracks":
        boxes = detections.boxes[columns]
        return cls(
            ids=np.full(len(boxes), TENTATIVE, np.int64),
            labels=detections.labels[columns],
            label_leads=np.ones(len(boxes), int),
            last_boxes=boxes,
            states=motion.initiate(boxes),
            embeddings=detections.embeddings[columns],
            score_sums=detections.scores[columns],
            frames_seen=np.ones(len(boxes), int),
            frames_lost=np.zeros(len(boxes), int),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: np.ndarray) -> "Tracks":
        return Tracks(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "Tracks") -> "Tracks":
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tracks(*map(np.concatenate, columns))

    def describe(self, rows: np.ndarray, detections: Detections, columns: np.ndarray) -> None:
        """Add the scores and the embeddings of confident detections to their tracks'."""
        self.frames_seen[rows] += 1
        self.score_sums[rows] += detections.scores[columns]
        if detections.embeddings.size:
            self._blend_embeddings(rows, detections.embeddings[columns])

    def _blend_embeddings(self, rows: np.ndarray, embeddings: np.ndarray) -> None:
        """A track's embedding is the mean of its first few detections', and then a running one."""
        shares = np.maximum(1 / self.frames_seen[rows], 1 - EMBEDDING_MOMENTUM)
        known = self.embeddings[rows]
        known += shares[:, None].astype(known.dtype) * (embeddings - known)
        self.embeddings[rows] = unit_vectors(known)

    def vote(self, rows: np.ndarray, labels: np.ndarray, patience: float) -> None:
        """Boyer and Moore's majority vote. A reported label changes only once it is behind by more
        than `patience` frames.
        """
        agrees = labels == self.labels[rows]
        self.label_leads[rows] += np.where(agrees, 1, -1)
        for row, label in zip(rows[~agrees], labels[~agrees], strict=True):
            if self.label_leads[row] < (0 if self.ids[row] == TENTATIVE else -patience):
                self.labels[row], self.label_leads[row] = label, -self.label_leads[row]
