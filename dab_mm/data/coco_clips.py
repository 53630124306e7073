"""Clips from COCO's format and its relatives: CocoVID, still images and CrowdHuman."""

import json
import re
from pathlib import Path

import numpy as np

from dab_mm.data.clip import Clip, ClipInfo, benchmark_distractors
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.mot_file import PERSON, new_rows, require_unique_ids
from dab_mm.errors import InputError

MIN_VISIBLE_IOU = 0.1  # CrowdHuman: of a person's visible box with the full one


def has_tracks(coco: CocoFile) -> bool:
    """Whether all images are frames of videos, and some boxes have ids."""
    are_frames = all("video_id" in image for image in coco.imgs.values())
    return are_frames and any("instance_id" in box for box in coco.anns.values())


def read_coco_clips(coco: CocoFile) -> list[Clip]:
    """An image without a `video_id` is a still."""
    annotations = Path(coco.path)
    numbers = {
        key: n if isinstance(key, str) else key for n, key in enumerate(sorted(coco.cats), 1)
    }
    class_names = {numbers[key]: category["name"] for key, category in coco.cats.items()}
    videos = {video["id"]: video for video in coco.dataset.get("videos", [])}
    groups: dict[tuple, list[dict]] = {}
    for image in coco.imgs.values():
        key = ("video", image["video_id"]) if "video_id" in image else ("image", image["id"])
        groups.setdefault(key, []).append(image)

    clips = []
    for (kind, key), images in groups.items():
        video = videos.get(key, {}) if kind == "video" else {}
        name = re.sub(r"[/\\:]", "_", str(video.get("name", f"{kind}_{key}")))  # names a file
        images.sort(key=lambda image: image.get("frame_id", 0))
        frames = range(1, len(images) + 1)
        truth = np.concatenate(
            [
                _rows(coco.imgToAnns[image["id"]], frame, numbers)
                for frame, image in zip(frames, images, strict=True)
            ]
        )
        if len(images) > 1:
            _require_ids([coco.imgToAnns[image["id"]] for image in images], annotations)
            require_unique_ids(truth[(truth["score"] != 0) & ~truth["crowd"]], annotations)
        distractors = benchmark_distractors(name)
        info = ClipInfo(
            name,
            {PERSON: "person"} if distractors else class_names,
            distractors,
            source=str(annotations),
        )
        sizes = {(image["width"], image["height"]) for image in images}
        size = sizes.pop() if len(sizes) == 1 and images[0]["width"] else None
        paths = [str(coco.image_path(image["id"])) for image in images]
        clips.append(
            Clip(info, frames, paths, truth if coco.anns else None, video.get("fps"), size)
        )
    return clips


def _require_ids(frames: list[list[dict]], path: Path) -> None:
    if not all("instance_id" in record for records in frames for record in records):
        raise InputError(f"{path}: a box in a video has no instance_id")


def _rows(records: list[dict], frame: int, numbers: dict) -> np.ndarray:
    return new_rows(
        len(records),
        frame=frame,
        id=[record.get("instance_id", index) for index, record in enumerate(records)],
        box=[record["bbox"] for record in records],
        score=[record.get("mot_conf", 1) for record in records],
        category=[numbers[record["category_id"]] for record in records],
        visibility=[record.get("visibility", 1) for record in records],
        crowd=[
            record["iscrowd"]
            or record.get("ignore")
            or _hidden(record["bbox"], record.get("vis_bbox"))
            for record in records
        ],
    )


def read_crowdhuman(annotations: Path, image_folder: Path) -> list[Clip]:
    """From an ``.odgt`` file. Regions that are not people are background."""
    clips = []
    try:
        for image in map(json.loads, filter(bytes.strip, annotations.read_bytes().splitlines())):
            people = [box for box in image["gtboxes"] if box["tag"] == "person"]
            truth = new_rows(
                len(people),
                frame=1,
                id=range(len(people)),
                box=[person["fbox"] for person in people],
                crowd=[
                    person.get("extra", {}).get("ignore") or _hidden(person["fbox"], person["vbox"])
                    for person in people
                ],
            )
            info = ClipInfo(image["ID"], {PERSON: "person"}, source=str(annotations))
            clips.append(Clip(info, [1], [str(image_folder / f"{image['ID']}.jpg")], truth))
    except (KeyError, ValueError) as error:
        raise InputError(f"{annotations}: not a CrowdHuman file: {error!r}") from error
    return clips


def _hidden(full: list[float], visible: list[float] | None) -> bool:
    if visible is None:
        return False
    shared = 1.0
    for axis in (0, 1):
        end = min(full[axis] + full[axis + 2], visible[axis] + visible[axis + 2])
        shared *= max(0, end - max(full[axis], visible[axis]))
    return shared < MIN_VISIBLE_IOU * (full[2] * full[3] + visible[2] * visible[3] - shared)
