"""Videos that stand in the place of a sequence's images: finding them, and choosing the frames."""

import glob
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, pairwise
from logging import WARNING
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from dab_mm.compat.pyav import av, lenient_metadata
from dab_mm.data.frame_cache import cached_frames
from dab_mm.data.reading import log_once
from dab_mm.data.video import is_named_as_video, is_video
from dab_mm.errors import InputError, some_of
from dab_mm.outputs import Outputs

MAX_EMPTY_FRAMES = 50  # a longer stretch without boxes is taken as not labelled
_VIDEOS = "videos"


def videos_in(folder: Path) -> list[Path]:
    return sorted(filter(_is_footage, folder.glob("[!.]*")))


def _is_footage(path: Path) -> bool:
    """Whether it is a video, and not one that dab-mm has drawn."""
    is_a_video = is_named_as_video(path) and is_video(path)
    return is_a_video and not Outputs(path.parent).is_output(path.name)


def videos_for(folder: Path) -> list[Path]:
    """The videos in a sequence's folder, or else those of its name beside it or in ``videos/``."""
    folder = folder.absolute()
    places = folder.parent, folder.parent / _VIDEOS, folder.parent.parent / _VIDEOS
    nearby = (path for place in places for path in place.glob(f"{glob.escape(folder.name)}.*"))
    namesakes = {path for path in nearby if path.stem == folder.name}
    return videos_in(folder) or sorted(filter(_is_footage, namesakes))


def folders_for(video: Path) -> list[Path]:
    """Where a video's labels may lie: the reverse of `videos_for`."""
    place = video.absolute().parent
    folders = {place, place / video.stem}
    if place.name == _VIDEOS:
        folders |= {place.parent / video.stem, *place.parent.glob(f"*/{glob.escape(video.stem)}")}
    return sorted(folders)


def refuse_zipped_labels(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(BadZipFile, OSError), ZipFile(path) as archive:
            if any(Path(name).name == "gt.txt" for name in archive.namelist()):
                raise InputError(f"{path}: the labels are still zipped. Unzip them into its folder")


def labelled_frames(video: Path, labelled: set[int]) -> dict[int, Path]:
    """The file of each frame to use, by its number. Without any labels, that is every frame."""
    if not labelled:
        return cached_frames(video, count(1))
    if 0 in labelled:
        raise InputError(f"{video}: its labels have a frame 0, but a video's frames count from 1")
    _require_square_pixels(video)
    last = max(labelled)
    too_far = last + MAX_EMPTY_FRAMES + 1  # if the video has this frame, its end is not labelled
    files = cached_frames(video, _with_short_gaps([*sorted(labelled), too_far]))
    if missing := sorted(labelled - files.keys()):
        raise InputError(
            f"{video}: ends before frame {some_of(missing)} of its labels. "
            "Are they of another video?"
        )
    is_end_labelled = too_far not in files
    if not is_end_labelled:
        files = {number: file for number, file in files.items() if number <= last}
    stretches = [f"{a + 1} to {b - 1}" for a, b in pairwise([0, *files]) if b - a > 1]
    if stretches := stretches + ([] if is_end_labelled else [f"{last + 1} to the end"]):
        log_once(
            f"{video}: {len(files)} frames are used. Frames {some_of(stretches)} are left out, "
            f"as over {MAX_EMPTY_FRAMES} in a row have no box",
            WARNING,
        )
    return files


def _with_short_gaps(numbers: list[int]) -> Iterator[int]:
    for before, number in pairwise([0, *numbers]):
        if number - before - 1 <= MAX_EMPTY_FRAMES:
            yield from range(before + 1, number)
        yield number


def _require_square_pixels(video: Path) -> None:
    """We read a video as a player stretches it, and a labelling tool may not."""
    with video.open("rb") as data, av.open(data, "r", **lenient_metadata()) as file:
        aspect = file.streams.video[0].sample_aspect_ratio or 1
    if not math.isclose(aspect, 1, rel_tol=0.005):
        raise InputError(
            f"{video}: its pixels are not square ({aspect}), so the boxes may be for its stored "
            "width or for the one that players show. Export the labels with their images"
        )
