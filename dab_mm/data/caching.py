"""Keeping work for later: resized images in memory, and files in the user's cache."""

import copy
import os
from pathlib import Path
from typing import Any

from mmcv.transforms import BaseTransform, Compose

from dab_mm.registry import TRANSFORMS


def user_cache() -> Path:
    """Raises an `OSError` if there is none: a container's user may have no home."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dab_mm")
    except RuntimeError as error:
        raise OSError(error) from error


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
