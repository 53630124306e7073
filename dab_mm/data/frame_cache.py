"""A video's frames as JPEG files in the user's cache, from which training can read at random."""

import math
import shutil
from collections.abc import Generator, Iterable
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock
from tqdm import tqdm

from dab_mm import __version__
from dab_mm.data.caching import user_cache
from dab_mm.data.reading import shared_parse
from dab_mm.data.video import read_frames
from dab_mm.errors import InputError
from dab_mm.outputs import digest_of

_JPEG_SETTINGS = (cv2.IMWRITE_JPEG_QUALITY, 95)  # PNG would be several times as slow to read


def cached_frames(video: Path, numbers: Iterable[int]) -> dict[int, Path]:
    """The file of each frame in the ascending `numbers`, as far as the video goes.

    The video is decoded only up to the last frame that is not there yet.
    """
    version = f"{__version__}-{shared_parse(digest_of)(video)}"
    try:
        versions = user_cache() / "video_frames" / sha256(bytes(video.resolve())).hexdigest()[:16]
        folder = versions / version
        versions.mkdir(parents=True, exist_ok=True)
        with FileLock(versions.with_suffix(".lock")):
            for replaced in set(versions.glob("[!.]*")) - {folder}:
                shutil.rmtree(replaced)
            folder.mkdir(exist_ok=True)
            return _fill(folder, video, numbers)
    except OSError as error:
        raise InputError(
            f"{video}: its frames can't be kept in the cache: {error}. "
            "Set XDG_CACHE_HOME to a folder that has room for them"
        ) from error


def _fill(folder: Path, video: Path, numbers: Iterable[int]) -> dict[int, Path]:
    length_file = folder / "length.txt"
    length = int(length_file.read_text()) if length_file.exists() else math.inf
    files, num_decoded = {}, 0
    with closing(_unbroken_frames(video)) as frames:
        for number in numbers:
            if number > length:
                break
            file = folder / f"{number:06}.jpg"
            if not file.exists():
                for num_decoded, pixels in frames:
                    if num_decoded == number:
                        _write_whole(file, cv2.imencode(".jpg", pixels, _JPEG_SETTINGS)[1].data)
                        break
                else:
                    _write_whole(length_file, b"%d" % num_decoded)
                    break
            files[number] = file
    return files


def _unbroken_frames(video: Path) -> Generator[tuple[int, np.ndarray], None, None]:
    """After a lost frame, there is no telling how the labelling tool went on counting."""
    with tqdm(desc=f"Decoding {video.name}", unit="frame", leave=False, disable=None) as progress:
        for due, (number, pixels) in enumerate(read_frames(video), 1):
            if number != due:
                raise InputError(f"{video}: the video is damaged: frame {due} can't be decoded")
            progress.update()
            yield number, pixels


def _write_whole(path: Path, contents: bytes | memoryview) -> None:
    """An interrupted run leaves no half of a file under its name."""
    draft = path.with_name("draft")
    draft.write_bytes(contents)
    draft.replace(path)
