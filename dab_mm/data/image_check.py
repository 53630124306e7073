"""Reading a data set's images before a run, so that none of them can end it in the middle."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from logging import WARNING
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tqdm import tqdm

from dab_mm import __version__
from dab_mm.data.caching import user_cache
from dab_mm.data.images import decode_image
from dab_mm.data.reading import log_once
from dab_mm.errors import InputError, collecting_errors, some_of

LabelledImage = tuple[str, tuple[int, int] | None]  # a path, and the width and height of its labels

_MIN_BYTES_TO_CACHE = 2**25  # less is checked within a second
_MAX_THREADS = 8


def require_images(images: Iterable[LabelledImage], source: object) -> None:
    """Refuse images that are missing, unreadable or not of their labelled size.

    A large set that has passed is not decoded again until one of its files or sizes changes.
    """
    images = list(dict.fromkeys(images))
    if missing := [path for path, _ in images if not Path(path).is_file()]:
        with collecting_errors() as check:
            check(lambda: _refuse_missing(missing, source))
            check(lambda: _decode_all([x for x in images if Path(x[0]).is_file()], source))
    record = _record_of(images)
    cut_short = _recall(record)
    if cut_short is None:
        cut_short = _decode_all(images, source)
        _remember(record, cut_short)
    if cut_short:
        names = ", ".join(images[index][0] for index in cut_short)
        log_once(f"{source} lists images that are cut short, but usable: {names}", WARNING)


def _refuse_missing(paths: list[str], source: object) -> None:
    raise InputError(f"{source} lists images that don't exist: {some_of(paths)}")


def _decode_all(images: list[LabelledImage], source: object) -> list[int]:
    """The indices of the images that are cut short."""
    with ThreadPool(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        results = pool.imap(_try_decoding, images)
        progress = tqdm(results, "Checking images", len(images), leave=False, disable=None, delay=2)
        outcomes = list(progress)
    if faults := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise InputError(f"{source} lists images that can't be used: {some_of(faults, 20)}")
    return [index for index, is_cut_short in enumerate(outcomes) if is_cut_short]


def _try_decoding(image: LabelledImage) -> bool | str:
    """Whether the image is cut short, or else its fault: as text, which holds on to no pixels."""
    try:
        return decode_image(*image, reduced=True)[1]
    except InputError as error:
        return str(error)


def _record_of(images: list[LabelledImage]) -> Path | None:
    """The file in the user's cache that stands for exactly these images, if they merit one."""
    digest, num_bytes = sha256(__version__.encode()), 0
    for path, size in images:
        status = Path(path).stat()
        identity = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest.update(repr((path, size, identity)).encode())
        num_bytes += status.st_size
    if num_bytes < _MIN_BYTES_TO_CACHE:
        return None
    try:
        return user_cache() / "checked_images" / f"{digest.hexdigest()}.json"
    except OSError:
        return None


def _recall(record: Path | None) -> list[int] | None:
    with suppress(OSError, ValueError):
        return json.loads(record.read_text()) if record else None
    return None


def _remember(record: Path | None, cut_short: list[int]) -> None:
    if record:
        with suppress(OSError):  # without a cache, the check is only repeated
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(cut_short))
