"""What `Detector` and `Tracker` share: a model behind its config's own test pipeline."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmengine import Config, DefaultScope
from mmengine.dataset import pseudo_collate

from dab_mm.apis.models import load_model
from dab_mm.data.clip import common_name
from dab_mm.data.config_parts import datasets_of
from dab_mm.data.images import with_our_loader
from dab_mm.errors import InputError, some_of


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
        self.tracks = hasattr(self.model, "tracker")
        self.wanted_labels = _labels_of(classes, self.classes, checkpoint)
        pipeline = datasets_of(self.model.cfg, "test")[0].pipeline
        with DefaultScope.overwrite_default_scope("mmdet"):
            self._pipeline = Compose(with_our_loader(pipeline))

    def prepare(self, image: np.ndarray, **metainfo: Any) -> dict[str, Any]:
        """One BGR image as the model's data loader would give it."""
        inputs = dict(img=image, img_id=0, img_path=None, instances=[])
        packed = self._pipeline({k: [v] for k, v in inputs.items()} if self.tracks else inputs)
        sample = packed["data_samples"]
        (sample[0] if self.tracks else sample).set_metainfo(metainfo)
        return packed

    @torch.no_grad()
    def predict(self, batch: Sequence[dict[str, Any]]) -> list[Any]:
        """Each image's `DetDataSample`, with only the wanted classes."""
        samples = self.model.test_step(pseudo_collate(batch))
        samples = [sample[0] if self.tracks else sample for sample in samples]
        field = "pred_track_instances" if self.tracks else "pred_instances"
        if len(self.wanted_labels) < len(self.classes):
            for sample in samples:
                found = sample.get(field)
                wanted = torch.isin(found.labels, found.labels.new_tensor(self.wanted_labels))
                setattr(sample, field, found[wanted])
        return samples


def check_score(score_thr: float | None) -> None:
    if score_thr is not None and not 0 <= score_thr <= 1:
        raise InputError(f"score_thr must be between 0 and 1, not {score_thr}")


def _labels_of(names: Iterable[str] | None, classes: Sequence[str], source: object) -> list[int]:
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
