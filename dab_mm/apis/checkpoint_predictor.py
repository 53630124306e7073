"""A checkpoint's model in PyTorch, behind its config's own test pipeline."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope
from mmengine.dataset import pseudo_collate

from dab_mm.apis.models import load_model
from dab_mm.association.frames import Frame, TrackedBoxes
from dab_mm.association.online import OnlineTracker
from dab_mm.data.config_parts import change_sizes, datasets_of, inference_size
from dab_mm.data.loading import with_our_loader
from dab_mm.detection.box_features import box_features, keeping_finest_map
from dab_mm.detection.canvas import CanvasPreprocessor
from dab_mm.errors import no_size_to_change
from dab_mm.inference.appearance import Embed
from dab_mm.inference.decoding import ScoredBoxes
from dab_mm.inference.resizing import Size, scaled
from dab_mm.ops.prepared import WeightCache, inference_with
from dab_mm.ops.transfer import download_instances
from dab_mm.tracking.tracker import frame_of


class CheckpointPredictor:
    """A `Predictor`. The arguments are `open_predictor`'s."""

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Config | None,
        device: str | torch.device | None,
        precision: str,
        short_side: int | None,
    ) -> None:
        self._model = load_model(checkpoint, config, device, precision)
        self._weights: WeightCache | None = {}
        self.classes: tuple[str, ...] = self._model.dataset_meta["classes"]
        self.score_thr: float | None = self._model.best_score_thr
        self.is_tracker = hasattr(self._model, "tracker")
        self.is_on_cpu: bool = next(self._model.parameters()).is_cpu
        self.trained_size = cast(Size | None, inference_size(self._model.cfg))
        self.training_image_size: Size | None = self._model.training_image_size
        if short_side:
            if not self.trained_size:
                raise no_size_to_change(checkpoint)
            self._scale_sizes(self.trained_size, short_side / min(self.trained_size))
        pipeline = datasets_of(self._model.cfg, "test")[0].pipeline
        with DefaultScope.overwrite_default_scope("mmdet"):
            self._pipeline = Compose(with_our_loader(pipeline))

    @property
    def model(self) -> Any:
        """Whoever has the model may change it, so its weights are no longer prepared just once."""
        self._weights = None
        return self._model

    def prepare(self, image: np.ndarray, /, **metainfo: Any) -> dict[str, Any]:
        """One BGR image [H, W, 3], as the model's data loader would give it."""
        inputs = dict(img=image, img_id=0, img_path=None, instances=[])
        if self.is_tracker:  # its pipeline takes a list of frames
            inputs = {key: [value] for key, value in inputs.items()}
        packed = self._pipeline(inputs)
        self._image_sample(packed["data_samples"]).set_metainfo(metainfo)
        return packed

    def predict(self, batch: Sequence[dict[str, Any]]) -> list[ScoredBoxes]:
        return list(map(_boxes_of, self.predict_samples(batch)))

    def predict_with_appearance(self, image: np.ndarray) -> tuple[ScoredBoxes, Embed]:
        with keeping_finest_map(self._model.backbone) as maps:
            (sample,) = self.predict_samples([self.prepare(image)])
        return _boxes_of(sample), partial(box_features, maps[0], sample)

    @property
    def tracker(self) -> OnlineTracker:
        return self._model.tracker

    def track(
        self, image: np.ndarray, frame_id: int, frame_rate: float
    ) -> tuple[TrackedBoxes, Frame]:
        packed = self.prepare(image, frame_id=frame_id, frame_rate=frame_rate, image=image)
        (sample,) = self.predict_samples([packed])
        pred = sample.pred_track_instances.numpy()
        tracks = TrackedBoxes(pred.bboxes, pred.instances_id, pred.scores, pred.labels)
        return tracks, frame_of(sample)

    def predict_samples(self, batch: Sequence[dict[str, Any]]) -> list[DetDataSample]:
        """All that the model says about each image."""
        with inference_with(self._weights):
            outputs = self._model.test_step(pseudo_collate(batch))
        return list(map(self._image_sample, outputs))

    def _image_sample(self, sample: Any) -> DetDataSample:
        return sample[0] if self.is_tracker else sample

    def _scale_sizes(self, size: Size, factor: float) -> None:
        change_sizes(self._model.cfg.test_dataloader, size, scaled(size, factor))
        if isinstance(canvas := self._model.data_preprocessor, CanvasPreprocessor):
            canvas.size = scaled(canvas.size, factor)


def _boxes_of(sample: DetDataSample) -> ScoredBoxes:
    pred = download_instances(sample.pred_instances).numpy()
    return ScoredBoxes(pred.bboxes, pred.scores, pred.labels)
