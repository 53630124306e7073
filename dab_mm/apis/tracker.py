"""Tracking frame by frame, with no knowledge of MMDetection."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine import Config

from dab_mm.apis.predictor import Predictor, check_score
from dab_mm.data.images import ImageSource, as_bgr
from dab_mm.errors import InputError
from dab_mm.tracking import TransCenterTracker
from dab_mm.visualization.explanations import explain_frame
from dab_mm.visualization.tracks import TrackPainter


@dataclass(frozen=True, eq=False)
class Tracks:
    """The N objects tracked in one frame."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom, in the frame's pixels
    ids: np.ndarray  # from 1
    scores: np.ndarray
    labels: np.ndarray  # indices into `classes`
    classes: tuple[str, ...] = field(repr=False)
    image: np.ndarray = field(repr=False)  # BGR
    sample: DetDataSample = field(repr=False)  # all that the model said of the frame

    @classmethod
    def of(cls, sample: DetDataSample, classes: tuple[str, ...], image: np.ndarray) -> "Tracks":
        found = sample.pred_track_instances.numpy()
        return cls(
            found.bboxes, found.instances_id, found.scores, found.labels, classes, image, sample
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def plot(self) -> np.ndarray:
        """A BGR copy of the frame, with the boxes and their ids."""
        return TrackPainter(self.classes).paint(self.image, self.boxes, self.ids, self.labels)

    def explain(self) -> np.ndarray:
        """A BGR picture of TransCenter's heatmap and displacements."""
        if "heatmap" not in self.sample:
            raise InputError("only TransCenter has a heatmap and displacements to explain")
        return explain_frame(self.image, self.sample)


class Tracker:
    """Follows objects through the frames of a clip.

    Args:
        checkpoint: TransCenter's, or a detector's, on whose boxes `TransCenterTracker` then runs.
            This and the next three are as for `load_model`.
        classes: Track only the classes of these names.
        score_thr: Track only detections of at least this score. By default, the tracker's own
            thresholds apply, by which a weaker detection can continue a track but not start one.
        frame_rate: The clip's, by default 30. It sets how far a lost object is expected to move.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Config | None = None,
        device: str | torch.device | None = None,
        precision: str = "fp32",
        classes: Iterable[str] | None = None,
        score_thr: float | None = None,
        frame_rate: float | None = None,
    ) -> None:
        check_score(score_thr)
        self._predictor = Predictor(checkpoint, config, device, precision, classes)
        self.model, self.classes = self._predictor.model, self._predictor.classes
        self.reported_labels, self.frame_rate = self._predictor.wanted_labels, frame_rate
        self._matcher = self.model.tracker if self._predictor.tracks else TransCenterTracker()
        self._matcher.require_score(score_thr)
        self.reset()

    def reset(self) -> None:
        """Start a new clip."""
        self._frame_id = 0

    def skip(self, num_frames: int) -> None:
        """Say that frames are missing here, so that objects are expected to have moved further."""
        self._frame_id += num_frames

    def update(self, frame: ImageSource) -> Tracks:
        """Track the next frame: a file, a PIL image, or a uint8 array in OpenCV's BGR order."""
        image = as_bgr(frame)
        packed = self._predictor.prepare(image, frame_id=self._frame_id, frame_rate=self.frame_rate)
        (sample,) = self._predictor.predict([packed])
        if not self._predictor.tracks:
            sample.pred_track_instances = self._matcher.track(sample)
        self._frame_id += 1
        return Tracks.of(sample, self.classes, image)
