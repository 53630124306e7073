"""Tracking frame by frame, with no knowledge of MMDetection."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.structures import InstanceData

from dab_mm.apis.predictor import labels_of, open_predictor
from dab_mm.apis.results import Tracks
from dab_mm.association.settings import TrackerSettings
from dab_mm.data.images import ImageSource, as_bgr
from dab_mm.detection.box_features import box_features, keeping_finest_map
from dab_mm.errors import require_score_threshold
from dab_mm.ops.transfer import download, download_instances
from dab_mm.tracking import TransCenterTracker


class Tracker:
    """Follows objects through the frames of a clip.

    Args:
        checkpoint: TransCenter's, or a detector's, on whose boxes `TransCenterTracker` then runs.
            This and the next three are as for `load_model`.
        classes: Track only the classes of these names.
        score_thr: Track only detections of at least this score. By default, a track starts at the
            threshold that the checkpoint stores, or else at the tracker's own, and a weaker
            detection can continue it.
        frame_rate: The clip's, by default 30. It sets how far a lost object is expected to move.
        settings: Other fields of `TrackerSettings`. They override the checkpoint's.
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
        short_side: int | None = None,
        runtime: str | None = None,
        **settings: Any,
    ) -> None:
        require_score_threshold(score_thr)
        TrackerSettings().overridden(**settings)  # a mistake is reported before the model loads
        self._predictor: Any = open_predictor(
            checkpoint, config, device, precision, short_side, runtime
        )
        self.model, self.classes = self._predictor.model, self._predictor.classes
        self.reported_labels, self.frame_rate = (
            labels_of(classes, self.classes, checkpoint),
            frame_rate,
        )
        if self._predictor.is_tracker:
            self._tracker = self.model.tracker
        else:
            self._tracker = TransCenterTracker.for_detector(self.model.best_score_thr)
        self._tracker.override(score_thr=score_thr, **settings)
        self.reset()

    def reset(self) -> None:
        """Start a new clip."""
        self._frame_id = 0

    def skip(self, num_frames: int) -> None:
        """Say that frames are missing here, so that objects are expected to have moved further."""
        self._frame_id += num_frames

    def update(self, frame: ImageSource) -> Tracks:
        """Track the next frame: a file or its bytes, a PIL image, or a BGR array [H, W, 3]."""
        image = as_bgr(frame)
        metainfo = dict(frame_id=self._frame_id, frame_rate=self.frame_rate, image=image)
        packed = self._predictor.prepare(image, **metainfo)
        if self._predictor.is_tracker:
            (sample,) = self._predictor.predict_samples([packed])
            sample.pred_track_instances = self._wanted(sample.pred_track_instances)
        else:
            sample = self._detect(packed)
            sample.pred_track_instances = self._tracker.track(sample)
        self._frame_id += 1
        return Tracks.of(sample, self.classes, image)

    def _detect(self, packed: dict[str, Any]) -> DetDataSample:
        """A detector's sample, with `embeddings` for the boxes that the tracker can use."""
        with keeping_finest_map(self.model.backbone) as maps:
            (sample,) = self._predictor.predict_samples([packed])
        sample.pred_instances = self._wanted(sample.pred_instances)
        if self._tracker.settings.with_appearance:
            found = sample.pred_instances = download_instances(sample.pred_instances)
            is_usable = found.scores >= self._tracker.settings.lowest_score
            (features,) = download(box_features(maps[0], found.bboxes[is_usable], sample))
            found.embeddings = features.new_zeros(len(found), features.shape[1])
            found.embeddings[is_usable] = features
        return sample

    def _wanted(self, pred: InstanceData) -> InstanceData:
        if len(self.reported_labels) == len(self.classes):
            return pred
        pred = download_instances(pred)  # mmengine refuses an index that is on Apple's GPU
        return pred[torch.isin(pred.labels, pred.labels.new_tensor(self.reported_labels))]
