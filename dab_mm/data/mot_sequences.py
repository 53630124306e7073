"""MOTChallenge sequences: images or a video, ``gt/gt.txt``, ``det/det.txt`` and ``seqinfo.ini``."""

import configparser
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from logging import WARNING
from pathlib import Path

import numpy as np

from dab_mm.data.clip import Classes, Clip, ClipInfo, benchmark_distractors, require_pixels
from dab_mm.data.image_formats import is_image
from dab_mm.data.images import images_in
from dab_mm.data.labelled_videos import (
    folders_for,
    labelled_frames,
    refuse_zipped_labels,
    videos_for,
    videos_in,
)
from dab_mm.data.labels.files import read_lines
from dab_mm.data.mot_file import PERSON, read_rows, read_rows_and_classes, require_unique_ids
from dab_mm.data.reading import log_once
from dab_mm.data.video import is_video, rate_and_length
from dab_mm.errors import InputError, collecting_errors, some_of

_TRUTH, _DETECTIONS, _SETTINGS = "gt/gt.txt", "det/det.txt", "seqinfo.ini"
_COPY = re.compile(r"(MOT17-\d+)-(?:DPM|FRCNN|SDP)")


def find_sequences(folder: Path) -> list[Path]:
    """The sequences in `folder`, or `folder` itself if it is one, or is a video."""
    if is_sequence(folder) or (folder.is_file() and is_video(folder)):
        return [folder]
    return sorted(filter(is_sequence, folder.glob("[!.]*")))


def is_sequence(folder: Path) -> bool:
    marks = truth_file(folder), folder / _DETECTIONS, folder / _SETTINGS, folder / "img1"
    return any(mark.exists() for mark in marks)


def truth_file(folder: Path) -> Path:
    """It may not exist."""
    return next(filter(Path.exists, [folder / _TRUTH, folder / "gt.txt"]), folder / _TRUTH)


def folder_of(video: Path) -> Path:
    """The sequence that has the video's labels."""
    labelled = [folder for folder in folders_for(video) if truth_file(folder).exists()]
    if len(labelled) > 1:
        files = some_of(map(truth_file, labelled))
        raise InputError(f"{video}: its labels may be any of {files}. Give the sequence's folder")
    if not labelled:
        refuse_zipped_labels(video.parent.glob("*.zip"))
        raise InputError(f"{video}: has no labels. Put its {_TRUTH} or gt.txt beside it")
    return labelled[0]


def video_of(folder: Path) -> Path | None:
    """The video that stands in the place of the sequence's images, if one does."""
    if not (videos := videos_for(folder)):
        return None
    labelled = _frames_in(read_truth(truth_file(folder), folder.name)[1])
    with suppress(InputError):
        if len(_find_images(folder)) >= len(labelled):  # fewer are screenshots, or the like
            return None
    if len(videos) > 1:
        raise InputError(
            f"{folder}: its labels may be for any of the videos {some_of(videos)}. "
            "Give the path of the right one, or move the others away"
        )
    return videos[0]


def report_unlabelled_videos(folder: Path) -> None:
    """Name the videos in `folder` and its sub-folders that belong to none of its sequences."""
    places = [folder] if is_sequence(folder) else [folder, *sorted(folder.glob("[!.]*/"))]
    labelled = [path for path in find_sequences(folder) if truth_file(path).exists()]
    used = {video for path in labelled for video in videos_for(path)}
    if others := [video for place in places for video in videos_in(place) if video not in used]:
        refuse_zipped_labels(path for video in others for path in video.parent.glob("*.zip"))
        log_once(f"{folder}: has no gt.txt for the videos {some_of(others)}", WARNING)


def read_sequences(folder: Path, with_detections: bool = False) -> list[Clip]:
    """MOT17's three copies of a video differ only in their detections. Without those, it is one."""
    groups: dict[str, list[Path]] = {}
    for path in find_sequences(folder):
        copy = None if with_detections else _COPY.fullmatch(path.name)
        groups.setdefault(copy[1] if copy else path.name, []).append(path)
    if not groups:
        raise InputError(f"{folder}: holds no MOTChallenge sequence, such as NAME/{_TRUTH}")
    with collecting_errors() as check:
        clips = [check(partial(_read_any, paths[0], with_detections)) for paths in groups.values()]
    for clip, (_, *copies) in zip(clips, groups.values(), strict=True):
        clip.info = replace(clip.info, copies=tuple(path.name for path in copies))
    return clips


def _read_any(path: Path, with_detections: bool) -> Clip:
    if path.is_file():
        return _with_video(_read_labels(folder_of(path), path.stem, with_detections), path)
    if video := video_of(path):
        return _with_video(_read_labels(path, path.name, with_detections), video)
    return read_sequence(path, with_detections)


def read_sequence(folder: Path, with_detections: bool = False) -> Clip:
    """A sequence of images."""
    images = _find_images(folder)
    clip = _read_labels(folder, folder.name, with_detections)
    frames = _number_frames(folder, images, _frames_in(clip.truth) | _frames_in(clip.detections))
    return replace(clip, frames=frames, images=list(map(str, images)))


def _with_video(clip: Clip, video: Path) -> Clip:
    own_rate, _ = rate_and_length(video)
    files = labelled_frames(video, _frames_in(clip.truth))
    images, rate = list(map(str, files.values())), clip.frame_rate or own_rate
    return replace(clip, frames=list(files), images=images, frame_rate=rate, is_from_video=True)


def _read_labels(folder: Path, name: str, with_detections: bool) -> Clip:
    """All of a sequence but its frames."""
    info, truth = read_truth(truth_file(folder), name)
    info = replace(info, source=str(folder))
    detections = read_rows(folder / _DETECTIONS) if with_detections else None
    return Clip(info, (), (), truth, frame_rate(folder), detections=detections)


def _frames_in(rows: np.ndarray | None) -> set[int]:
    return set() if rows is None else set(rows["frame"].tolist())


def read_truth(path: Path, name: str) -> tuple[ClipInfo, np.ndarray | None]:
    """The ground truth of the sequence `name`, if `path` exists, and what its categories mean."""
    truth, has_classes = read_rows_and_classes(path) if path.exists() else (None, False)
    labels, classes = path.with_name("labels.txt"), Classes.NAMED
    used = [] if truth is None else np.unique(truth["category"][truth["score"] != 0]).tolist()
    if distractors := benchmark_distractors(name):
        names = {PERSON: "person"}
    elif labels.exists():  # as CVAT writes it
        names = read_lines(labels)
        if not has_classes and len(names) > 1 and used:
            names, classes = {PERSON: class_name(PERSON)}, Classes.ABSENT
        if unnamed := set(used) - names.keys():
            raise InputError(
                f"{labels}: has no line for the class {some_of(unnamed)} of {path.name}"
            )
    else:
        names = {number: class_name(number) for number in used}
        classes = Classes.NUMBERED if has_classes else Classes.ABSENT
    if truth is not None:
        require_unique_ids(truth[truth["score"] != 0], path)
        require_pixels(truth["box"], path)
        # CVAT writes 0 for a box that is marked as occluded, however much of it shows.
        is_flag = np.isin(truth["visibility"], (0, 1)).all()
        if is_flag and (labels.exists() or not distractors):
            truth["visibility"] = 1
    return ClipInfo(name, names, distractors, classes=classes), truth


def class_name(category: int) -> str:
    return "person" if category == PERSON else f"class {category}"


def numbered_classes(names: Iterable[str]) -> dict[int, str]:
    """Those of `names` that `class_name` makes up, by their categories."""
    matches = (re.fullmatch(r"person|class (\d+)", name) for name in names)
    return {int(match[1] or PERSON): match[0] for match in matches if match}


def frame_rate(folder: Path) -> float | None:
    text = _read_settings(folder).get("framerate")
    try:
        return (float(text) or None) if text else None
    except ValueError as error:
        raise InputError(f"{folder / _SETTINGS}: frameRate is not a number: {text}") from error


def _read_settings(folder: Path) -> Mapping[str, str]:
    in_any_case = (path for path in folder.glob("*.[iI][nN][iI]") if path.name.lower() == _SETTINGS)
    path = min(in_any_case, default=folder / _SETTINGS)
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}") from error
    return {
        key: value.strip("\"'") for section in parser.values() for key, value in section.items()
    }


def has_frames(folder: Path) -> bool:
    return any(map(is_image, folder.rglob("[!.]*")))


def _find_images(folder: Path) -> list[Path]:
    usual_place = _read_settings(folder).get("imdir", "img1").replace("\\", "/")
    if images := images_in(folder / usual_place) or images_in(folder):
        return images
    found = {path.name: images for path in folder.glob("[!.]*/") if (images := images_in(path))}
    if len(found) != 1:
        cause = f"has images in {some_of(sorted(found))}" if found else "has no frames"
        raise InputError(
            f"{folder}: {cause}. Put its video there, or its images in img1, or name their folder "
            f"in {_SETTINGS}"
        )
    return found.popitem()[1]


def _number_frames(folder: Path, images: list[Path], labelled: set[int]) -> Sequence[int]:
    """The numbers in the images' names if the labels use those, or else their order from 1."""
    counted = range(1, len(images) + 1)
    named = [int(found[1]) for path in images if (found := re.search(r"(\d+)\D*$", path.stem))]
    choices: list[Sequence[int]] = [counted]
    if len(set(named)) == len(images) and named == sorted(named):
        from_one = [number + 1 for number in named]
        choices = [from_one, named] if named[0] == 0 else [named, counted]
    for numbers in choices:
        if labelled <= set(numbers):
            return numbers
    missing = sorted(labelled - set(choices[0]))
    raise InputError(f"{folder}: has labels but no image for frame {some_of(missing)}")
