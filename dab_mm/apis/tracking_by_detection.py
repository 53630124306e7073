"""A detector with the tracker behind it."""

from collections.abc import Sequence

import numpy as np

from dab_mm.apis.predictor import Predictor
from dab_mm.association.frames import Frame, TrackedBoxes
from dab_mm.association.online import OnlineTracker
from dab_mm.association.settings import TrackerSettings
from dab_mm.inference.decoding import ScoredBoxes
from dab_mm.inference.resizing import size_of
from dab_mm.inference.stitching import stitch
from dab_mm.inference.tiles import Tiling, views_of


class TrackingByDetection:
    """A `FrameTracker` of the objects that have one of these `labels`."""

    def __init__(self, predictor: Predictor, labels: Sequence[int], tiling: Tiling) -> None:
        self._predictor, self._labels, self._tiling = predictor, labels, tiling
        self.tracker = OnlineTracker(TrackerSettings.for_detector(predictor.score_thr))

    def track(
        self, image: np.ndarray, frame_id: int, frame_rate: float
    ) -> tuple[TrackedBoxes, Frame]:
        found, embeddings = self._detect_in_views(image)
        size = image.shape[0], image.shape[1]
        frame = Frame(*found, embeddings, image=image, size=size, frame_rate=frame_rate)
        return self.tracker.update(frame, frame_id), frame

    def _detect_in_views(self, image: np.ndarray) -> tuple[ScoredBoxes, np.ndarray | None]:
        """As `_detect`, in any tiles too. An object keeps the embedding of its best sighting."""
        windows = self._tiling.windows(size_of(image))
        by_view, embeddings = zip(*map(self._detect, views_of(image, windows)), strict=True)
        found, sources = stitch(windows, by_view)
        return found, None if embeddings[0] is None else np.concatenate(embeddings)[sources]

    def _detect(self, image: np.ndarray) -> tuple[ScoredBoxes, np.ndarray | None]:
        """The N detections that the tracker can use, and any embeddings [N, D] of them."""
        settings = self.tracker.settings
        found, embed = self._predictor.predict_with_appearance(image)
        is_wanted = np.isin(found.labels, self._labels)
        found = found.select(is_wanted & (found.scores >= settings.lowest_score))
        return found, embed(found.boxes) if embed and settings.with_appearance else None
