"""The data set of images with COCO, YOLO or Pascal VOC labels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet import datasets
from mmdet.datasets.api_wrappers import COCO

from dab_mm.data.coco_file import CocoFile
from dab_mm.data.image_check import require_images
from dab_mm.data.images import read_image
from dab_mm.data.loading import with_our_loader
from dab_mm.data.reading import log_counts
from dab_mm.errors import InputError
from dab_mm.registry import DATASETS

_USED = "used"


class MMDetCocoFile(CocoFile, COCO):
    """With the names by which MMDetection's data set and metric call pycocotools."""


@DATASETS.register_module()
class CocoDataset(datasets.CocoDataset):
    """MMDetection's, but a label means the same class in every file, whatever its ids and order.

    `ann_file`, `split` and `val_share` are as `CocoFile` takes them.
    """

    def __init__(
        self,
        pipeline: Sequence = (),
        split: str | None = None,
        val_share: float = 0,
        **settings: Any,
    ) -> None:
        self.split, self.val_share = split, val_share
        super().__init__(pipeline=with_our_loader(list(pipeline)), **settings)

    def COCOAPI(self, path: str) -> CocoFile:
        return MMDetCocoFile(path, self.split, self.val_share, self.data_prefix.get("img"))

    def load_data_list(self) -> list[dict]:
        self._fates: Counter[str] = Counter()
        items = super().load_data_list()
        if not items:
            raise InputError(f"{self.ann_file}: lists no images")
        if not self.backend_args:
            images = ((item["img_path"], (item["width"], item["height"])) for item in items)
            require_images(images, self.ann_file)
        return items

    def parse_data_info(self, raw_data_info: dict) -> dict:
        image, boxes = raw_data_info["raw_img_info"], raw_data_info["raw_ann_info"]
        if not self.backend_args:
            image = {**image, "file_name": self.coco.image_names[image["id"]]}
        if image["width"] is None:
            path = Path(self.data_prefix["img"], image["file_name"])
            height, width = read_image(path).shape[:2]
            image = {**image, "width": width, "height": height}
        self._fates.update(self._fate(box, image) for box in boxes)
        return super().parse_data_info({**raw_data_info, "raw_img_info": image})

    def _fate(self, box: dict, image: dict) -> str:
        """What MMDetection's `parse_data_info` does with a box, and why."""
        left, top, width, height = box["bbox"]
        if box["category_id"] not in self.cat2label:
            return "dropped for their class"
        if box.get("ignore"):
            return "dropped as marked 'ignore'"
        if not (-width < left < image["width"] and -height < top < image["height"]):
            return "dropped as outside their image"
        if min(width, height) < 1:
            return "dropped as under a pixel wide or high"
        return "ignored as crowds" if box["iscrowd"] else _USED

    def filter_data(self) -> list[dict]:
        kept = super().filter_data()
        if self.test_mode:  # the metric reads the boxes for itself
            return kept
        total = self._fates.total()
        used = self._fates.pop(_USED, 0)
        if total and not used:
            causes = ", ".join(f"{count} {fate}" for fate, count in self._fates.items())
            raise InputError(f"{self.ann_file}: no box is left to train on: {causes}")
        log_counts(self.ann_file, total, "boxes", self._fates)
        filtered = {"dropped by filter_cfg as empty or small": len(self.data_list) - len(kept)}
        log_counts(self.ann_file, len(self.data_list), "images", filtered)
        return kept

    @classmethod
    def _load_metainfo(cls, metainfo: dict | None = None) -> dict:
        loaded = super()._load_metainfo(metainfo)
        if loaded["palette"] and len(loaded["palette"]) < len(loaded["classes"]):
            loaded["palette"] = None  # COCO's 80 colours are too few: have them drawn
        return loaded
