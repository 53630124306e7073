"""Tracking frame by frame, with no knowledge of MMDetection."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from mmcv.transforms import Compose
from mmengine import Config, DefaultScope
from mmengine.dataset import pseudo_collate

from dab_mm.apis.config_edits import datasets_of
from dab_mm.apis.models import load_model
from dab_mm.data.images import ImageSource, as_bgr
from dab_mm.errors import InputError
from dab_mm.tracking import TransCenter


@dataclass(frozen=True)
class Tracks:
    """The N objects tracked in one frame."""

    boxes: np.ndarray  # [N, 4]: left, top, right, bottom, in the frame's pixels
    ids: np.ndarray  # from 1
    scores: np.ndarray
    labels: np.ndarray  # indices into `Tracker.classes`

    def __len__(self) -> int:
        return len(self.ids)


class Tracker:
    """Follows objects through the frames of a clip.

    Args:
        checkpoint: Of a TransCenter model. This and the next three are as for `load_model`.
        frame_rate: The clip's, by default 30. It sets how far a lost object is expected to move.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Config | None = None,
        device: str | torch.device | None = None,
        precision: str = "fp32",
        frame_rate: float | None = None,
    ) -> None:
        self.model = load_model(checkpoint, config, device, precision)
        if not isinstance(self.model, TransCenter):
            raise InputError(f"{checkpoint}: not a TransCenter checkpoint")
        self.classes: tuple[str, ...] = self.model.dataset_meta["classes"]
        self.frame_rate = frame_rate
        with DefaultScope.overwrite_default_scope("mmdet"):
            self._pipeline = Compose(datasets_of(self.model.cfg, "test")[0].pipeline)
        self.reset()

    def reset(self) -> None:
        """Start a new clip."""
        self._frame_id = 0

    def update(self, frame: ImageSource) -> Tracks:
        """Track the next frame: a file, a PIL image, or a uint8 array in OpenCV's BGR order."""
        image = as_bgr(frame)
        inputs = dict(
            img=image,
            ori_shape=image.shape[:2],
            img_id=self._frame_id,
            frame_id=self._frame_id,
            instances=[],
        )
        packed = self._pipeline({key: [value] for key, value in inputs.items()})
        packed["data_samples"][0].set_metainfo({"frame_rate": self.frame_rate})
        (video,) = self.model.test_step(pseudo_collate([packed]))
        self._frame_id += 1
        found = video[0].pred_track_instances.numpy()
        return Tracks(found.bboxes, found.instances_id, found.scores, found.labels)
