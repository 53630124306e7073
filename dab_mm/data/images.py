"""Reading images: the one way for training, testing, the commands and the Python API."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from logging import WARNING
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from dab_mm.data.image_formats import (
    EncodedImage,
    format_by_name,
    is_image,
    is_thumbnail,
    name_of,
    open_image,
)
from dab_mm.data.limits import require_aspect_ratio
from dab_mm.errors import InputError, some_of
from dab_mm.log import log

ImageSource = EncodedImage | bytearray | memoryview | np.ndarray | Image.Image

_MIN_16_BIT_PEAK = 64  # of 255: data of 14 bits or fewer stays below
_JPEG_FILLER = (127, 128)  # the grey that stands for missing data
_SINGLE_PICTURE_FORMATS = ("MPO", "PSD")  # their other frames are previews or layers
_WRITTEN_FORMATS = ("BMP", "JPEG", "PNG", "TIFF", "WEBP")
_EXIF_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = [_EXIF_TURNS[orientation] for orientation in (5, 6, 7, 8)]


def natural_order(path: Path) -> str:
    """A sorting key by which 2.jpg comes before 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.as_posix())


def images_in(folder: Path) -> list[Path]:
    return sorted(filter(is_image, folder.glob("[!.]*")), key=natural_order)


def as_bgr(source: ImageSource) -> np.ndarray:
    """uint8 [H, W, 3]. An array must be grey, or in OpenCV's order already: BGR or BGRA."""
    if isinstance(source, Image.Image):
        return _pixels(_upright(source), "a PIL image")
    if isinstance(source, EncodedImage):
        return read_image(source)
    if isinstance(source, bytearray | memoryview):
        return read_image(bytes(source))
    if not isinstance(source, np.ndarray):
        raise InputError(
            "an image must be a path, the bytes of a file, a PIL image or a NumPy array, not "
            f"{type(source).__name__}"
        )
    image = np.atleast_3d(source)
    usable = source.ndim in (2, 3) and source.size and image.shape[2] in (1, 3, 4)
    if source.dtype != np.uint8 or not usable:
        raise InputError(
            "an image array must be uint8 [H, W] or [H, W, 1, 3 or 4], not "
            f"{source.dtype} {list(source.shape)}"
        )
    require_aspect_ratio(image.shape[:2], "an image array")
    return np.ascontiguousarray(np.broadcast_to(image[..., :3], (*image.shape[:2], 3)))


def read_image(source: EncodedImage, labelled_size: tuple[int, int] | None = None) -> np.ndarray:
    """BGR, turned as its EXIF data says, unless only the stored pixels have the `labelled_size`."""
    pixels, is_cut_short = decode_image(source, labelled_size)
    if is_cut_short:  # the logger shows a warning only once
        log(f"{name_of(source)}: the file is cut short. Any missing part is grey", WARNING)
    return pixels


def decode_image(
    source: EncodedImage, labelled_size: tuple[int, int] | None = None, reduced: bool = False
) -> tuple[np.ndarray, bool]:
    """The pixels, and whether the file is a JPEG that lacks its end.

    With `reduced`, a JPEG is checked as usual but decoded at an eighth of its size, to save time.
    """
    name = name_of(source)
    with open_image(source) as image:
        file, stored_size = image.fp, image.size  # type: ignore[attr-defined]
        require_aspect_ratio(stored_size, name)
        deep = ";16" in str(image.tile)  # type: ignore[attr-defined]
        if reduced and image.format in ("JPEG", "MPO"):
            image.draft(None, (max(image.width // 8, 1), max(image.height // 8, 1)))
        image.load()
        is_cut_short = getattr(file, "is_cut_short", False)
        if is_cut_short and np.isin(np.asarray(image)[image.height // 2 :], _JPEG_FILLER).all():
            raise InputError(f"{name}: not a readable image: over half of it is missing")
        upright = _upright(image)
        upright_size = stored_size if upright.size == image.size else stored_size[::-1]
        if labelled_size in (None, upright_size):
            return _pixels(upright, name, deep), is_cut_short
        if labelled_size == stored_size:
            return _pixels(image, name, deep), is_cut_short
    raise InputError(f"{name}: its size is {upright_size}, but it is labelled as {labelled_size}")


class ImageSizes(NamedTuple):
    """Each is a width and a height. They differ if EXIF data gives the image a quarter turn."""

    upright: tuple[int, int]
    stored: tuple[int, int]


def image_sizes_of(path: Path) -> ImageSizes:
    """Without decoding the image."""
    with open_image(path) as image:
        # Pillow gives a TIFF's size as it will be once it is turned.
        is_turned = image.format != "TIFF" and _turn_of(image) in _QUARTER_TURNS
        return ImageSizes(image.size[::-1] if is_turned else image.size, image.size)


def list_pages(path: Path) -> tuple[list[int], float | None]:
    """The indices of a TIFF's pages or an animation's frames, and an animation's frame rate."""
    pages: list[int] = []
    milliseconds = 0.0
    with open_image(path) as image:
        if image.format in _SINGLE_PICTURE_FORMATS or not getattr(image, "is_animated", False):
            return [0], None
        for index in count():
            try:
                image.seek(index)
                if image.format in ("WEBP", "AVIF"):  # only decoding tells their durations
                    image.load()
            except EOFError:
                break
            except Exception:  # a damaged page, which `read_pages` reports in its turn
                return [*pages, index], None
            if not is_thumbnail(image):
                pages.append(index)
                milliseconds += image.info.get("duration", 0)
    return pages, 1000 * len(pages) / milliseconds if milliseconds else None


def read_pages(path: Path, pages: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Each good page's number and pixels, and then an `InputError` if there are others."""
    faults = []
    with open_image(path) as image:
        for number, index in enumerate(pages, 1):
            try:
                image.seek(index)
                deep = ";16" in str(image.tile)  # type: ignore[attr-defined]
                pixels = _pixels(_upright(image), f"page {number}", deep)
            except Exception as error:
                faults.append(error if isinstance(error, InputError) else f"page {number}: {error}")
            else:
                yield number, pixels
    if faults:
        raise InputError(f"{path}: has pages that can't be read: {some_of(faults)}")


def _upright(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this doesn't rewrite the other tags, which may be odd."""
    image.load()  # Pillow turns a TIFF as it loads it
    turn = _turn_of(image)
    return image if turn is None else image.transpose(turn)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # as in a browser, unreadable metadata means no turn
        exif = Image.Image.getexif(image)  # a PNG's own method would decode it
        return _EXIF_TURNS.get(exif.get(ExifTags.Base.Orientation, 1))
    return None


def _pixels(image: Image.Image, name: object, deep: bool = False) -> np.ndarray:
    require_aspect_ratio(image.size, name)
    if image.mode.startswith(("I", "F")):
        values, deep = np.asarray(image), True
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise InputError(f"{name}: has 32-bit pixels. Scale it to 8 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    if deep and rgb.max() < _MIN_16_BIT_PEAK:
        raise InputError(
            f"{name}: has 16-bit pixels but uses only the low bits, so it would be read as black. "
            "Scale it to 8 bits"
        )
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)


def picture_name(name: str) -> str:
    """The name for a drawing of the picture `name`. It gains ``.jpg`` if its format is rare."""
    return name if format_by_name(Path(name)) in _WRITTEN_FORMATS else f"{name}.jpg"


def write_image(path: Path, picture: np.ndarray) -> None:
    """Write BGR pixels in the format that the name tells, or as a JPEG if that format is rare."""
    named_format = format_by_name(path)
    suffix = f".{named_format}" if named_format in _WRITTEN_FORMATS else ".jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(suffix, picture)[1].tobytes())
