"""The COCO-format data set."""

from collections.abc import Sequence
from typing import Any

from mmdet import datasets

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.images import require_images, with_our_loader
from dab_mm.errors import InputError
from dab_mm.registry import DATASETS


@DATASETS.register_module()
class CocoDataset(datasets.CocoDataset):
    """MMDetection's, but a label means the same class in every file, whatever its ids and order."""

    COCOAPI = CocoFile

    def __init__(self, pipeline: Sequence = (), **settings: Any) -> None:
        super().__init__(pipeline=with_our_loader(list(pipeline)), **settings)

    def load_data_list(self) -> list[dict]:
        items = super().load_data_list()
        if not items:
            raise InputError(f"{self.ann_file}: lists no images")
        if not self.backend_args:
            require_images((item["img_path"] for item in items), self.ann_file)
        return items

    @classmethod
    def _load_metainfo(cls, metainfo: dict | None = None) -> dict:
        loaded = super()._load_metainfo(metainfo)
        if loaded["palette"] and len(loaded["palette"]) < len(loaded["classes"]):
            loaded["palette"] = None  # COCO's 80 colours are too few: have them drawn
        return loaded
