"""The demo: draw data, train on it, score unseen data and draw what the model finds there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import mmcv

from dab_mm.apis.detector import Detector
from dab_mm.apis.tracker import Tracker
from dab_mm.commands.running import train
from dab_mm.config_files import read_config
from dab_mm.data.images import images_in, write_image
from dab_mm.data.shapes import write_moving_shapes, write_shapes
from dab_mm.data.video import video_writer
from dab_mm.outputs import Outputs
from dab_mm.training.config import Options
from dab_mm.visualization.tracks import TrackPainter

NUM_IMAGES = {"train": 4000, "val": 200}
CLIPS = {"train": (300, 5), "val": (4, 60)}  # how many, and their frames
CHECKPOINT = "model.pth"  # as the configs name it
FRAME_RATE = 15
NUM_PICTURES = 8
ZOOM = 5
DATA, PICTURES, CLIP = "data", "pictures", "tracks.mp4"


def claim(detection_folder: Path, tracking_folder: Path) -> None:
    """Refuse at once, rather than after the first model has trained."""
    _outputs(detection_folder).claim_folder(DATA)
    _outputs(detection_folder).claim_folder(PICTURES)
    _outputs(tracking_folder).claim_folder(DATA)
    _outputs(tracking_folder).claim(CLIP)


def run_detection_demo(folder: Path, iterations: int | None = None) -> dict[str, float]:
    """Write ``data/``, ``model.pth`` and ``pictures/`` under `folder`, and return the metrics."""
    with _writing_folder(folder, DATA) as data:
        for seed, (split, num_images) in enumerate(NUM_IMAGES.items()):
            write_shapes(data, split, num_images, seed)
    metrics = _train_and_score("dab_detr_demo", folder, iterations)
    images = [folder / f"data/images/val_{index}.png" for index in range(NUM_PICTURES)]
    with _writing_folder(folder, PICTURES) as pictures:
        _draw_detections(folder / CHECKPOINT, images, pictures)
    return metrics


def run_tracking_demo(folder: Path, iterations: int | None = None) -> dict[str, float]:
    """Write ``data/``, ``model.pth`` and ``tracks.mp4`` under `folder`, and return the metrics."""
    seeds = count()
    with _writing_folder(folder, DATA) as data:
        for split, (num_clips, num_frames) in CLIPS.items():
            for index in range(num_clips):
                write_moving_shapes(data / f"{split}/{split}_{index}", num_frames, next(seeds))
    metrics = _train_and_score("transcenter_demo", folder, iterations)
    with _outputs(folder).writing(CLIP) as clip:
        _draw_tracks(folder / CHECKPOINT, folder / "data/val/val_0/img1", clip)
    return metrics


def _outputs(folder: Path) -> Outputs:
    return Outputs(folder, "dab-mm demo")


@contextmanager
def _writing_folder(folder: Path, name: str) -> Iterator[Path]:
    """An empty draft, whose files then take the place of those in ``folder/name``."""
    outputs = _outputs(folder)
    with outputs.drafting() as drafts:
        yield drafts
        outputs.remove_folder(name)
        for draft in sorted(filter(Path.is_file, drafts.rglob("*"))):
            outputs.place(draft, f"{name}/{draft.relative_to(drafts).as_posix()}")


def _train_and_score(config: str, folder: Path, iterations: int | None) -> dict[str, float]:
    overrides = {"train_cfg.max_iters": iterations} if iterations else {}
    options = Options(data=folder / "data", work_dir=folder, overrides=overrides)
    return train(read_config(config), options).test()


def _draw_tracks(checkpoint: Path, frames: Path, out: Path) -> None:
    tracker = Tracker(checkpoint)
    painter = TrackPainter(tracker.classes)
    with video_writer(out, FRAME_RATE) as write:
        for tracks in map(tracker.update, images_in(frames)):
            pixels = mmcv.imrescale(tracks.image, ZOOM)
            write(painter.paint(pixels, tracks.boxes * ZOOM, tracks.ids, tracks.labels))


def _draw_detections(checkpoint: Path, images: list[Path], folder: Path) -> None:
    for path, found in zip(images, Detector(checkpoint)(images), strict=True):
        zoomed = replace(found, image=mmcv.imrescale(found.image, ZOOM), boxes=found.boxes * ZOOM)
        write_image(folder / path.name, zoomed.plot())
