"""What `Detector` and `Tracker` return."""

from dataclasses import dataclass, field

import numpy as np
from mmdet.structures import DetDataSample

from dab_mm.errors import InputError
from dab_mm.visualization.boxes import draw_detections
from dab_mm.visualization.explanations import explain_frame
from dab_mm.visualization.tracks import TrackPainter

PICTURE_SCORE_THR = 0.3


class _Objects:
    labels: np.ndarray
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        """Each object's class name."""
        return [self.classes[label] for label in self.labels]


@dataclass(frozen=True, eq=False)
class Detections(_Objects):
    """The N objects found in one image, the best first."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom, in the image's pixels
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]: indices into `classes`
    classes: tuple[str, ...] = field(repr=False)
    image: np.ndarray = field(repr=False)  # [H, W, 3], BGR

    def plot(self, score_thr: float = PICTURE_SCORE_THR) -> np.ndarray:
        """A BGR copy of the image, with the boxes of at least this score."""
        shown = self.scores >= score_thr
        boxes, scores, labels = self.boxes[shown], self.scores[shown], self.labels[shown]
        return draw_detections(self.image, boxes, scores, labels, self.classes)


@dataclass(frozen=True, eq=False)
class Tracks(_Objects):
    """The N objects tracked in one frame."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom, in the frame's pixels
    ids: np.ndarray  # [N], from 1
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]: indices into `classes`
    classes: tuple[str, ...] = field(repr=False)
    image: np.ndarray = field(repr=False)  # [H, W, 3], BGR
    sample: DetDataSample = field(repr=False)  # all of the model's outputs for the frame

    @classmethod
    def of(cls, sample: DetDataSample, classes: tuple[str, ...], image: np.ndarray) -> "Tracks":
        pred = sample.pred_track_instances.numpy()
        return cls(pred.bboxes, pred.instances_id, pred.scores, pred.labels, classes, image, sample)

    def plot(self) -> np.ndarray:
        """A BGR copy of the frame, with the boxes and their ids."""
        return TrackPainter(self.classes).paint(self.image, self.boxes, self.ids, self.labels)

    def explain(self) -> np.ndarray:
        """A BGR picture of TransCenter's heatmap and displacements."""
        if "heatmap" not in self.sample:
            raise InputError("only TransCenter has a heatmap and displacements to explain")
        return explain_frame(self.image, self.sample)
