"""A way to resize that MMDetection lacks."""

from mmdet.datasets.transforms import Resize

from dab_mm.inference.resizing import size_of, size_within
from dab_mm.registry import TRANSFORMS


@TRANSFORMS.register_module()
class ResizeWithin(Resize):
    """Keeps the image's shape, and fits it within `scale`, (width, height).

    `Resize` with `keep_ratio` would turn those limits to suit an upright image.
    """

    def _resize_img(self, results: dict) -> None:
        results["scale"] = size_within(size_of(results["img"]), self.scale)
        super()._resize_img(results)
