"""The COCO-format data set."""

from mmdet import datasets

from dab_mm.data.coco_file import CocoFile
from dab_mm.registry import DATASETS


@DATASETS.register_module()
class CocoDataset(datasets.CocoDataset):
    """MMDetection's, but a label means the same class in every file, whatever its ids and order."""

    COCOAPI = CocoFile

    @classmethod
    def _load_metainfo(cls, metainfo: dict | None = None) -> dict:
        loaded = super()._load_metainfo(metainfo)
        if loaded["palette"] and len(loaded["palette"]) < len(loaded["classes"]):
            loaded["palette"] = None  # COCO's 80 colours are too few: have them drawn
        return loaded
