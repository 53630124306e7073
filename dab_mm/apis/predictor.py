"""What `Detector` and `Tracker` share: a model behind its config's own test pipeline."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData

from dab_mm.apis.models import load_model
from dab_mm.data.clip import common_name
from dab_mm.data.config_parts import datasets_of
from dab_mm.data.loading import with_our_loader
from dab_mm.errors import InputError, some_of
from dab_mm.ops.transfer import download_instances


class Predictor:
    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Config | None,
        device: str | torch.device | None,
        precision: str,
        classes: Iterable[str] | None,
    ) -> None:
        self.model = load_model(checkpoint, config, device, precision)
        self.classes: tuple[str, ...] = self.model.dataset_meta["classes"]
        self.is_tracker = hasattr(self.model, "tracker")
        self.wanted_labels = labels_of(classes, self.classes, checkpoint)
        pipeline = datasets_of(self.model.cfg, "test")[0].pipeline
        with DefaultScope.overwrite_default_scope("mmdet"):
            self._pipeline = Compose(with_our_loader(pipeline))

    def prepare(self, image: np.ndarray, /, **metainfo: Any) -> dict[str, Any]:
        """One BGR image [H, W, 3], as the model's data loader would give it."""
        inputs = dict(img=image, img_id=0, img_path=None, instances=[])
        if self.is_tracker:  # its pipeline takes a list of frames
            inputs = {key: [value] for key, value in inputs.items()}
        packed = self._pipeline(inputs)
        self._image_sample(packed["data_samples"]).set_metainfo(metainfo)
        return packed

    @torch.no_grad()
    def predict(self, batch: Sequence[dict[str, Any]]) -> list[DetDataSample]:
        """Each image's predictions, of the wanted classes only."""
        outputs = self.model.test_step(pseudo_collate(batch))
        samples = [self._image_sample(output) for output in outputs]
        if len(self.wanted_labels) == len(self.classes):
            return samples
        for sample in samples:
            if self.is_tracker:
                sample.pred_track_instances = self._wanted(sample.pred_track_instances)
            else:
                sample.pred_instances = self._wanted(sample.pred_instances)
        return samples

    def _image_sample(self, sample: Any) -> DetDataSample:
        return sample[0] if self.is_tracker else sample

    def _wanted(self, pred: InstanceData) -> InstanceData:
        pred = download_instances(pred)  # mmengine refuses an index that is on Apple's GPU
        return pred[torch.isin(pred.labels, pred.labels.new_tensor(self.wanted_labels))]


def labels_of(names: Iterable[str] | None, classes: Sequence[str], source: object) -> list[int]:
    labels = {common_name(name): label for label, name in enumerate(classes)}
    if names is None:
        return list(range(len(classes)))
    wanted = list(map(common_name, [names] if isinstance(names, str) else names))
    if unknown := [name for name in wanted if name not in labels]:
        raise InputError(
            f"{source} has no class {some_of(map(repr, unknown))}. Give each name by itself, "
            f"from: {some_of(classes, 100)}"
        )
    return sorted({labels[name] for name in wanted})
