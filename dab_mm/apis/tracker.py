"""Tracking frame by frame, with no knowledge of MMDetection."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dab_mm.apis.predictor import FrameTracker, labels_of, open_predictor
from dab_mm.apis.results import Tracks
from dab_mm.apis.tracking_by_detection import TrackingByDetection
from dab_mm.association.frames import DEFAULT_FRAME_RATE
from dab_mm.association.settings import TrackerSettings
from dab_mm.data.images import ImageSource, as_bgr
from dab_mm.errors import InputError, require_score_threshold
from dab_mm.inference.tiles import Tiling, require_tile

if TYPE_CHECKING:
    import torch
    from mmengine import Config


class Tracker:
    """Follows objects through the frames of a clip.

    Args:
        checkpoint: TransCenter's, or a detector's, on whose boxes the tracker then runs, or an
            exported ``.onnx`` file of either. This and the next three are as for `Detector`.
        classes: Track only the classes of these names.
        score_thr: Track only detections of at least this score. By default, a track starts at the
            threshold that the checkpoint stores, or else at the tracker's own, and a weaker
            detection can continue it.
        frame_rate: The clip's, by default 30. It sets how far a lost object is expected to move.
        short_side: This, `runtime` and `tile` are as for `Detector`. TransCenter takes no tiles.
        settings: Other fields of `TrackerSettings`. They override the checkpoint's.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: "str | Path | Config | None" = None,
        device: "str | torch.device | None" = None,
        precision: str = "fp32",
        classes: Iterable[str] | None = None,
        score_thr: float | None = None,
        frame_rate: float | None = None,
        short_side: int | None = None,
        runtime: str | None = None,
        tile: bool | int | None = None,
        **settings: Any,
    ) -> None:
        require_score_threshold(score_thr)
        require_tile(tile)
        TrackerSettings().overridden(**settings)  # a mistake is reported before the model loads
        predictor: Any = open_predictor(
            checkpoint, config, device, precision, short_side, runtime, to_track=True
        )
        if tile and predictor.is_tracker:
            raise InputError(
                f"{checkpoint}: TransCenter follows objects across whole frames, so it takes no "
                "tiles. Give it a larger short side, or track with a detector"
            )
        sizes = predictor.trained_size, predictor.training_image_size
        self.tiling = Tiling(tile, *sizes, short_side)
        self._predictor, self.classes = predictor, predictor.classes
        self.reported_labels = labels_of(classes, self.classes, checkpoint)
        self.frame_rate, self.can_explain = frame_rate, predictor.is_tracker
        self._route: FrameTracker = predictor
        if not predictor.is_tracker:
            self._route = TrackingByDetection(predictor, self.reported_labels, self.tiling)
        self._route.tracker.override(score_thr=score_thr, **settings)
        self.reset()

    @property
    def model(self) -> Any:
        """As `Detector.model`."""
        return self._predictor.model

    def reset(self) -> None:
        """Start a new clip."""
        self._frame_id = 0

    def skip(self, num_frames: int) -> None:
        """Say that frames are missing here, so that objects are expected to have moved further."""
        if self._frame_id:  # a clip starts at the frame with id 0, whatever came before it
            self._frame_id += num_frames

    def update(self, frame: ImageSource) -> Tracks:
        """Track the next frame: a file or its bytes, a PIL image, or a BGR array [H, W, 3]."""
        image = as_bgr(frame)
        frame_rate = self.frame_rate or DEFAULT_FRAME_RATE
        boxes, given = self._route.track(image, self._frame_id, frame_rate)
        self._frame_id += 1
        tracks = Tracks(*boxes, self.classes, image, given)
        return tracks[np.isin(tracks.labels, self.reported_labels)]  # TransCenter tracks them all
