"""The tracker itself: frame by frame, and clip after clip."""

from dataclasses import replace
from typing import Any

from dab_mm.association.authors import AuthorsAssociation
from dab_mm.association.clips import FrameCounter
from dab_mm.association.default import DefaultAssociation
from dab_mm.association.frames import Association, Frame, TrackedBoxes
from dab_mm.association.settings import TrackerSettings
from dab_mm.errors import InputError


class OnlineTracker:
    """Runs the association that its settings choose, and starts it afresh for each clip."""

    _association: Association

    def __init__(self, settings: TrackerSettings) -> None:
        self.settings = settings
        self.reset()

    def override(self, **settings: Any) -> None:
        """Apply a user's settings, as `TrackerSettings.overridden` does, and forget all tracks."""
        self.settings = self.settings.overridden(**settings)
        self.reset()

    def reset(self) -> None:
        """Forget all tracks. A new `video_id`, or a `frame_id` that doesn't rise, does so too."""
        self._frame_counter = FrameCounter()

    def update(self, frame: Frame, frame_id: int | None, video_id: object = None) -> TrackedBoxes:
        if self.settings.public and frame.public_corners is None:
            raise InputError(
                "the tracker is in public mode, but the frame has no public detections"
            )
        elapsed_frames = self._frame_counter.advance(frame_id, video_id)
        if elapsed_frames == 0:  # a new clip
            kind = AuthorsAssociation if self.settings.is_authors else DefaultAssociation
            self._association = kind(self.settings)
        in_float64 = replace(
            frame,
            corners=frame.corners.astype(float),
            scores=frame.scores.astype(float),
            public_corners=frame.public_corners if self.settings.public else None,
            elapsed_frames=elapsed_frames or 1,
        )
        indices, ids, labels = self._association.update(in_float64)
        return TrackedBoxes(frame.corners[indices], ids, frame.scores[indices], labels)
