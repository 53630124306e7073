"""Images as users hand them to the Python API."""

from pathlib import Path

import mmcv
import numpy as np
from PIL import Image

from dab_mm.errors import InputError

ImageSource = str | Path | np.ndarray | Image.Image


def as_bgr(source: ImageSource) -> np.ndarray:
    """uint8 [H, W, 3]. An array must be grey, or in OpenCV's order already: BGR or BGRA."""
    if isinstance(source, Image.Image):
        return mmcv.rgb2bgr(np.asarray(source.convert("RGB")))
    if not isinstance(source, np.ndarray):
        if not Path(source).is_file():
            raise InputError(f"{source}: no such file")
        content = Path(source).read_bytes()
        if not content or (image := mmcv.imfrombytes(content)) is None:
            raise InputError(f"{source}: not a readable image")
        return image
    image = np.atleast_3d(source)
    if source.dtype != np.uint8 or source.ndim not in (2, 3) or image.shape[2] not in (1, 3, 4):
        raise InputError(
            "an image array must be uint8 [H, W] or [H, W, 1, 3 or 4], not "
            f"{source.dtype} {list(source.shape)}"
        )
    return np.ascontiguousarray(np.broadcast_to(image[..., :3], (*image.shape[:2], 3)))
