"""MMDetection's data preprocessors, without their waits for a GPU."""

from typing import Any

from mmdet.models import data_preprocessors as stock
from mmdet.structures import TrackDataSample
from mmengine.model import BaseDataPreprocessor

from dab_mm.ops.transfer import uploads_asynchronously, without_blocking_uploads
from dab_mm.registry import MODELS


class _WithoutWaits(BaseDataPreprocessor):
    def forward(self, data: dict, training: bool = False) -> dict:
        self._non_blocking = uploads_asynchronously(self.device)
        with without_blocking_uploads(self.device):
            return super().forward(data, training)


@MODELS.register_module()
class DetDataPreprocessor(_WithoutWaits, stock.DetDataPreprocessor):
    """Takes the settings of `mmdet.DetDataPreprocessor`."""


@MODELS.register_module()
class TrackDataPreprocessor(_WithoutWaits, stock.TrackDataPreprocessor):
    """Leaves the samples on the host, where TransCenter makes its targets and runs its tracker."""

    def cast_data(self, data: Any) -> Any:
        return data if isinstance(data, TrackDataSample) else super().cast_data(data)
