"""The transforms that load a pipeline's images."""

import copy
from typing import Any

from mmcv.transforms import BaseTransform, Compose

from dab_mm.data.images import decode_image
from dab_mm.registry import TRANSFORMS


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """Reads `img_path`, unless the image is there already."""

    def transform(self, results: dict) -> dict:
        if "img" not in results:
            size = (results["width"], results["height"]) if "width" in results else None
            # The data set has named the files that are cut short; each worker would repeat it.
            results["img"], _ = decode_image(results["img_path"], size)
        results["img_shape"] = results["ori_shape"] = results["img"].shape[:2]
        return results


def with_our_loader(steps: Any) -> Any:
    """A pipeline's config with `LoadImage` for each plain `LoadImageFromFile`.

    Configs keep the stock name, because MMDetection's `DetInferencer` looks for it.
    """
    if isinstance(steps, list):
        return list(map(with_our_loader, steps))
    if not isinstance(steps, dict):
        return steps
    if {key: value for key, value in steps.items() if value} == {"type": "LoadImageFromFile"}:
        return {"type": "dab_mm.LoadImage"}
    return {key: with_our_loader(value) for key, value in steps.items()}


@TRANSFORMS.register_module()
class Cached(BaseTransform):
    """Runs `transforms`, which must draw nothing at random, once for each image.

    Decoding a large photograph can take longer than training on it. Images that come after the
    first `megabytes` are not kept.
    """

    def __init__(self, transforms: list[dict], megabytes: int = 1000) -> None:
        self.transforms = Compose(transforms)
        self._bytes_left = megabytes * 2**20
        self._kept: dict[Any, dict] = {}

    def transform(self, results: dict) -> dict:
        if (key := results["img_id"]) not in self._kept:
            results = self.transforms(results)
            if results["img"].nbytes > self._bytes_left:
                return results
            self._bytes_left -= results["img"].nbytes
            # The raw annotations have been loaded, and would be slow to copy.
            self._kept[key] = {**results, "instances": []}
        return copy.deepcopy(self._kept[key])
