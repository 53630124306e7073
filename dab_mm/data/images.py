"""Reading images: the one way for training, testing, the commands and the Python API."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from PIL import Image, ImageOps

from dab_mm.data.limits import LONGEST_ASPECT_RATIO
from dab_mm.errors import InputError, some_of
from dab_mm.files import drafted
from dab_mm.registry import TRANSFORMS

ImageSource = str | Path | np.ndarray | Image.Image

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_DIMMEST_16_BIT_PEAK = 64  # of 255: data of 14 bits or fewer stays below


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def natural_order(path: Path) -> str:
    """A sorting key by which 2.jpg comes before 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.as_posix())


def images_in(folder: Path) -> list[Path]:
    return sorted(filter(is_image, folder.glob("*")), key=natural_order)


def as_bgr(source: ImageSource) -> np.ndarray:
    """uint8 [H, W, 3]. An array must be grey, or in OpenCV's order already: BGR or BGRA."""
    if isinstance(source, Image.Image):
        return _pixels(ImageOps.exif_transpose(source), "a PIL image")
    if not isinstance(source, np.ndarray):
        return read_image(source)
    image = np.atleast_3d(source)
    usable = source.ndim in (2, 3) and source.size and image.shape[2] in (1, 3, 4)
    if source.dtype != np.uint8 or not usable:
        raise InputError(
            "an image array must be uint8 [H, W] or [H, W, 1, 3 or 4], not "
            f"{source.dtype} {list(source.shape)}"
        )
    _require_usual_shape(image.shape[:2], "an image array")
    return np.ascontiguousarray(np.broadcast_to(image[..., :3], (*image.shape[:2], 3)))


def read_image(path: str | Path, labelled_size: tuple[int, int] | None = None) -> np.ndarray:
    """BGR, turned as its EXIF data says, unless only the stored pixels have the `labelled_size`.

    Pillow reads it, because OpenCV accepts a truncated file and has no useful limit on size.
    """
    try:
        with Image.open(path) as image:
            deep = ";16" in str(image.tile)  # type: ignore[attr-defined]
            upright = ImageOps.exif_transpose(image)
            fitting = [form for form in (upright, image) if labelled_size in (None, form.size)]
            pixels = _pixels(fitting[0], path, deep) if fitting else None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image: {error}") from error
    if pixels is None:
        raise InputError(
            f"{path}: its size is {upright.size}, but it is labelled as {labelled_size}"
        )
    return pixels


def _pixels(image: Image.Image, name: object, deep: bool = False) -> np.ndarray:
    _require_usual_shape(image.size, name)
    if image.mode.startswith(("I", "F")):
        values, deep = np.asarray(image), True
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise InputError(f"{name}: has 32-bit pixels. Scale it to 8 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if deep and rgb.max() < _DIMMEST_16_BIT_PEAK:
        raise InputError(
            f"{name}: has 16-bit pixels but uses only the low bits, so it would be read as black. "
            "Scale it to 8 bits"
        )
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)


def _require_usual_shape(size: tuple[int, ...], name: object) -> None:
    if max(size) > LONGEST_ASPECT_RATIO * min(size):
        raise InputError(f"{name}: is over {LONGEST_ASPECT_RATIO} times as long as it is wide")


def require_images(paths: Iterable[str], source: object) -> None:
    if missing := [path for path in paths if not Path(path).is_file()]:
        raise InputError(f"{source} lists images that don't exist: {some_of(missing)}")


def write_image(path: Path, picture: np.ndarray) -> None:
    with drafted(path) as draft:
        draft.write_bytes(cv2.imencode(path.suffix, picture)[1].tobytes())


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """Reads `img_path`, unless the image is there already."""

    def transform(self, results: dict) -> dict:
        if "img" not in results:
            size = (results["width"], results["height"]) if "width" in results else None
            results["img"] = read_image(results["img_path"], size)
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
