"""Which files are pictures, and opening them with Pillow without changing its global settings."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageFile, UnidentifiedImageError

from dab_mm.errors import InputError

EncodedImage = str | Path | bytes  # a picture's file, or its contents

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_JPEG_METADATA_MARKERS = (*range(0xFFE0, 0xFFF0), 0xFFFE)
_JPEG_USED_SEGMENTS = {0xFFE0: 16, 0xFFE1: 16, 0xFFEE: 14}  # JFIF, EXIF, Adobe: their least lengths
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_USED_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"acTL", b"fcTL", b"IDAT", b"fdAT", b"IEND")
_TIFF_SUBFILE_TYPE = 254


@cache
def picture_formats() -> tuple[str, ...]:
    """The formats that Pillow decodes itself. It also identifies HDF5, MPEG, EPS and others."""
    with suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.preinit()  # the common formats first
    Image.init()
    stubs = ImageFile.StubImageFile.__subclasses__()
    decoded = (name for name in Image.ID if Image.OPEN[name][0] not in stubs)
    return tuple(name for name in decoded if Image.MIME.get(name, "image/").startswith("image/"))


def format_by_name(path: Path) -> str | None:
    formats = picture_formats()
    found = Image.registered_extensions().get(path.suffix.lower())
    found = "JPEG" if found == "MPO" else found
    return found if found in formats else None


def is_image(path: Path) -> bool:
    """Whether a file is named as a picture, even if it is damaged, or else holds one."""
    if format_by_name(path):
        return not path.is_dir()
    if not path.is_file():
        return False
    with_signature = [name for name in picture_formats() if Image.OPEN[name][1]]
    try:
        if is_heif(path):
            return True
        with Image.open(path, formats=with_signature) as image:
            return not is_thumbnail(image)  # which is all that Pillow finds in a camera's raw file
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False


def is_thumbnail(page: Image.Image) -> bool:
    """Whether a TIFF's page is a reduced copy of another."""
    return bool(getattr(page, "tag_v2", {}).get(_TIFF_SUBFILE_TYPE, 0) & 1)


def name_of(source: EncodedImage) -> str:
    """What a message calls it."""
    return f"the {len(source)} bytes given" if isinstance(source, bytes) else str(source)


def is_heif(source: EncodedImage) -> bool:
    """HEIC or AVIF. PyAV would take it for a video, and give only its first tile."""
    with _open(source) as file:
        start = file.read(64)
    return start[4:8] == b"ftyp" and (b"mif1" in start or b"msf1" in start)


class _EndedJpeg(io.BytesIO):
    """A JPEG with a spare end marker, which only a decoder that runs out of data reaches."""

    def __init__(self, jpeg: bytes) -> None:
        super().__init__(jpeg + _JPEG_END)
        self._length, self.is_cut_short = len(jpeg), False

    def read(self, size: int | None = -1) -> bytes:
        remaining = self._length - self.tell()
        if remaining <= 0:
            self.is_cut_short = True
        elif size is not None and size > remaining:
            size = remaining
        return super().read(size)


@contextmanager
def open_image(source: EncodedImage) -> Iterator[Image.Image]:
    """Whatever a decoder raises in the block becomes an `InputError` that names the file."""
    name = name_of(source)
    try:
        with _open_bytes(source) as file, Image.open(file, formats=picture_formats()) as image:
            yield image
    except InputError:
        raise
    except UnidentifiedImageError as error:
        cause = "it is damaged, or its format is unknown"
        if is_heif(source):
            cause = (
                "HEIC needs `pip install pillow-heif`, and AVIF needs Pillow 11.3 or later from "
                "PyPI. If you have those, the file is damaged"
            )
        raise InputError(f"{name}: not a readable image: {cause}") from error
    except Exception as error:  # on damaged files, Pillow's plug-ins raise errors of every kind
        raise InputError(f"{name}: not a readable image: {error}") from error


def _open(source: EncodedImage) -> io.BufferedReader:
    if isinstance(source, bytes):
        return io.BufferedReader(io.BytesIO(source))
    return Path(source).open("rb")


def _open_bytes(source: EncodedImage) -> BinaryIO:
    with _open(source) as file:
        start = file.peek(len(_PNG_START))
        if start.startswith(_JPEG_START):
            return _EndedJpeg(_without_unused_segments(file.read()))
        if start.startswith(_PNG_START):
            return _without_unused_chunks(file.read())
    return _open(source)


def _without_unused_segments(jpeg: bytes) -> bytes:
    """Pillow refuses a JPEG with malformed metadata. Without its index of previews and depth
    maps, a phone's photo is also one picture to Pillow, and not several.
    """
    kept, start = [jpeg[:2]], 2
    while start + 4 <= len(jpeg):
        marker, length = struct.unpack_from(">HH", jpeg, start)
        if marker not in _JPEG_METADATA_MARKERS:
            break
        end = start + length + 2
        if length >= _JPEG_USED_SEGMENTS.get(marker, math.inf):
            kept.append(jpeg[start:end])
        start = end
    return b"".join([*kept, jpeg[start:]])


def _without_unused_chunks(png: bytes) -> io.BytesIO:
    """Pillow refuses a PNG whose text, colour profile or other metadata is large or malformed."""
    kept, start = [_PNG_START], len(_PNG_START)
    while start + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, start)
        end = start + length + 12  # with the length, the kind and the checksum
        if kind in _PNG_USED_CHUNKS:
            kept.append(png[start:end])
        start = end
    return io.BytesIO(b"".join(kept))
