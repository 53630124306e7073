"""Data sets of clips. An item is a frame: to train on, paired with a neighbour."""

from abc import ABCMeta, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler

from dab_mm.data.clip import Classes, Clip, common_name
from dab_mm.data.coco_clips import read_coco_clips, read_crowdhuman
from dab_mm.data.coco_file import CocoFile
from dab_mm.data.image_check import require_images
from dab_mm.data.mot_file import PERSON, corners, in_frame, new_rows
from dab_mm.data.mot_sequences import numbered_classes, read_sequences
from dab_mm.data.names import match_classes
from dab_mm.data.reading import log_counts, log_once
from dab_mm.errors import InputError, some_of
from dab_mm.registry import DATA_SAMPLERS, DATASETS

MIN_VISIBILITY = 0.1


class ClipDataset(BaseDataset, metaclass=ABCMeta):
    """The pipeline gets a list for each key, as `TransformBroadcaster` takes: one frame to test
    on, or the current and the previous frame to train on. Being flat, such data sets can be joined
    by `ConcatDataset`, and drawn from by `DefaultSampler`.

    Classes are matched by name. Without `metainfo.classes`, they are the data's.

    Args:
        max_frame_gap: The "previous" frame lies up to so many frames before or after.
        half: ``first`` or ``second``, to use that half of each clip.
    """

    def __init__(self, max_frame_gap: int = 2, half: str | None = None, **settings: Any) -> None:
        self.max_frame_gap, self.half = max_frame_gap, half
        super().__init__(**{"data_prefix": dict(img_path=""), **settings}, serialize_data=False)

    @property
    def _source(self) -> str:
        return self.ann_file or self.data_prefix["img_path"]

    @abstractmethod
    def read_clips(self, images: Path) -> list[Clip]: ...

    def load_data_list(self) -> list[dict]:
        self.clips = self.read_clips(Path(self.data_prefix["img_path"]))
        images = ((path, clip.size) for clip in self.clips for path in clip.images)
        require_images(images, self._source)
        self._labels = self._settle_classes()
        if self.half:
            log_once(f"{self._source}: using the {self.half} half of each clip")
        items = []
        for index, clip in enumerate(self.clips):
            if clip.truth is None and not self.test_mode:
                raise InputError(f"{clip.info.name} has no ground truth to train on")
            length = len(clip.frames)
            halves = {None: (0, length), "first": (0, length // 2), "second": (length // 2, length)}
            span = range(*halves[self.half])
            items += [dict(clip=index, position=position, span=span) for position in span]
        if not items:
            raise InputError(f"{self._source}: has no frames to use")
        return items

    def _settle_classes(self) -> dict[str, int]:
        """Each class's label, by its common name."""
        given: tuple[str, ...] = self._metainfo.get("classes") or ()
        if len(given) == 1 and all(clip.info.classes is Classes.ABSENT for clip in self.clips):
            log_once(f"{self._source}: has no classes, so every box is taken as {given[0]}")
            for clip in self.clips:
                clip.info = replace(clip.info, class_names={PERSON: given[0]})
        named = (pair for clip in self.clips for pair in clip.info.class_names.items())
        pairs = sorted({(number, common_name(name)) for number, name in named})
        found = {name: number for number, name in pairs}
        if not len(pairs) == len(found) == len(dict(pairs)):
            raise InputError(f"{self._source}: its clips number their classes differently: {pairs}")
        classes = given or tuple(found) or ("person",)
        self._metainfo["classes"] = classes
        in_data = match_classes(dict(enumerate(classes)), {name: name for name in found})
        labels = {in_data.get(n, common_name(name)): n for n, name in enumerate(classes)}
        absent, others = labels.keys() - found.keys(), found.keys() - labels.keys()
        if absent and others:
            raise InputError(
                f"{self._source} has no class {some_of(sorted(absent))}, which the config or the "
                f"checkpoint names, but has {some_of(sorted(others))}"
            )
        if others:
            log_once(f"{self._source}: leaving out the classes {some_of(sorted(others))}")
        # A class that one clip lacks is still a false positive there.
        known = {number: name for number, name in pairs if name in labels}
        if not any(clip.info.distractors for clip in self.clips):
            known = numbered_classes(absent) | known
        names = known or dict(enumerate(labels, 1))
        for clip in self.clips:
            clip.info = replace(clip.info, class_names=names, classes=Classes.NAMED)
        return labels

    def filter_data(self) -> list[dict]:
        """With `filter_cfg.filter_empty_gt`, train only on frames that have an object."""
        if self.test_mode:
            return self.data_list
        self._log_unused_boxes()
        if not (self.filter_cfg or {}).get("filter_empty_gt"):
            return self.data_list
        kept = [
            item
            for item in self.data_list
            if self._instances(self.clips[item["clip"]], item["position"])
        ]
        filtered = {"dropped by filter_cfg as empty": len(self.data_list) - len(kept)}
        log_counts(self._source, len(self.data_list), "frames", filtered)
        return kept

    def _log_unused_boxes(self) -> None:
        spans = {item["clip"]: item["span"] for item in self.data_list}
        parts = []
        for index, span in spans.items():
            clip = self.clips[index]
            assert clip.truth is not None
            parts.append(
                clip.truth[np.isin(clip.truth["frame"], clip.frames[span.start : span.stop])]
            )
        rows = np.concatenate(parts)
        marked = rows[rows["score"] != 0]
        objects = _objects(rows, self.clips[0])  # all clips have the same classes by now
        fates = {
            "dropped for their confidence of 0": len(rows) - len(marked),
            "dropped for their class": len(marked) - len(objects),
            f"ignored as crowds or under {MIN_VISIBILITY:.0%} visible": _ignored(objects).sum(),
        }
        log_counts(self._source, len(rows), "boxes", fates)

    def prepare_data(self, idx: int) -> Any:
        item = self.data_list[idx]
        clip, position, span = self.clips[item["clip"]], item["position"], item["span"]
        frames = [self._frame(clip, position, span)]
        if not self.test_mode:
            other = self._draw_neighbour(clip, position, span)
            frames.append({**self._frame(clip, other, span), "simulated": other == position})
        packed = self.pipeline({key: [frame[key] for frame in frames] for key in frames[0]})
        if self.test_mode:  # here, so that no choice of `meta_keys` can lose it
            packed["data_samples"][0].set_metainfo(_for_tracking_and_scoring(clip, position))
        return packed

    def _draw_neighbour(self, clip: Clip, position: int, span: range) -> int:
        first = max(span.start, position - self.max_frame_gap)
        other = np.random.randint(first, min(span.stop, position + self.max_frame_gap + 1))
        skips_frames = clip.frames[other] - clip.frames[position] != other - position
        return position if clip.is_from_video and skips_frames else other

    def _frame(self, clip: Clip, position: int, span: range) -> dict[str, Any]:
        return dict(
            img_path=clip.images[position],
            img_id=clip.frames[position],
            video_id=clip.info.name,
            frame_id=position - span.start,
            ori_video_length=len(span),
            instances=self._instances(clip, position),
            simulated=False,
            **(dict(zip(("width", "height"), clip.size, strict=True)) if clip.size else {}),
        )

    def _instances(self, clip: Clip, position: int) -> list[dict[str, Any]]:
        rows = new_rows() if clip.truth is None else in_frame(clip.truth, clip.frames[position])
        names = clip.info.class_names
        rows = _objects(rows, clip)
        columns = (corners(rows), rows["category"], rows["id"], _ignored(rows))
        return [
            dict(
                bbox=box,
                bbox_label=self._labels[names[category]],
                instance_id=id,
                ignore_flag=ignore,
            )
            for box, category, id, ignore in zip(*(c.tolist() for c in columns), strict=True)
        ]


def _objects(rows: np.ndarray, clip: Clip) -> np.ndarray:
    return rows[(rows["score"] != 0) & np.isin(rows["category"], list(clip.info.class_names))]


def _ignored(rows: np.ndarray) -> np.ndarray:
    return rows["crowd"] | (rows["visibility"] < MIN_VISIBILITY)


def _for_tracking_and_scoring(clip: Clip, position: int) -> dict[str, Any]:
    number = clip.frames[position]
    truth = None if clip.truth is None else in_frame(clip.truth, number)
    metainfo = dict(clip=clip.info, frame_number=number, frame_rate=clip.frame_rate, truth=truth)
    if clip.detections is not None:
        metainfo["public_bboxes"] = corners(in_frame(clip.detections, number))
    return metainfo


@DATASETS.register_module()
class MOTDataset(ClipDataset):
    """The MOTChallenge sequences at `data_prefix.img_path`. `public` reads their detections."""

    def __init__(self, public: bool = False, **settings: Any) -> None:
        self.public = public
        super().__init__(**settings)

    def read_clips(self, images: Path) -> list[Clip]:
        return read_sequences(images, with_detections=self.public)


@DATASETS.register_module()
class CocoVideoDataset(ClipDataset):
    """A CocoVID file, or stills in any format. `split` is as `CocoFile` takes it."""

    def __init__(self, split: str | None = None, **settings: Any) -> None:
        self.split = split
        super().__init__(**settings)

    def read_clips(self, images: Path) -> list[Clip]:
        return read_coco_clips(CocoFile(self.ann_file, self.split, images=images))


@DATASETS.register_module()
class CrowdHumanDataset(ClipDataset):
    """CrowdHuman's own ``.odgt`` file."""

    def read_clips(self, images: Path) -> list[Clip]:
        return read_crowdhuman(Path(self.ann_file), images)


@DATA_SAMPLERS.register_module()
class ClipSampler(Sampler):
    """For testing: each process gets whole clips, in order. It may get none."""

    def __init__(self, dataset: ClipDataset, seed: int | None = None) -> None:
        rank, world_size = get_dist_info()
        items = enumerate(dataset.data_list)
        self.indices = [index for index, item in items if item["clip"] % world_size == rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)
