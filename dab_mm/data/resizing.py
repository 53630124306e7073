"""A way to resize that MMDetection lacks."""

from mmdet.datasets.transforms import Resize

from dab_mm.registry import TRANSFORMS


@TRANSFORMS.register_module()
class ResizeWithin(Resize):
    """Keeps the image's shape, and fits it within `scale`, (width, height).

    `Resize` with `keep_ratio` would turn those limits to suit an upright image.
    """

    def _resize_img(self, results: dict) -> None:
        height, width = results["img"].shape[:2]
        factor = min(self.scale[0] / width, self.scale[1] / height)
        results["scale"] = max(1, int(width * factor)), max(1, int(height * factor))
        super()._resize_img(results)
