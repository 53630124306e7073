"""Write the work folders that `test_released.py` opens, with a released version of dab-mm.

    cd EMPTY_FOLDER && PYTHONPATH=CHECKOUT_OF_THE_RELEASE python THIS_FILE ARCHIVE.tar.xz

Each run is interrupted in its third step. ``expected.json`` holds what the release finds.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import dab_mm

# isort: split
import pytest
from mmengine.runner import IterBasedTrainLoop

from dab_mm.cli import main
from dab_mm.data.shapes import write_moving_shapes, write_shapes

WIDTH = 8


def narrowed(*attentions):
    layers = ("encoder.layer_cfg", "decoder.layer_cfg")
    return [
        *("model.backbone.init_cfg=None", "model.backbone.base_channels=2"),
        *(f"model.neck.out_channels={WIDTH}", "model.neck.norm_cfg.num_groups=1"),
        *(f"model.positional_encoding.num_feats={WIDTH // 2}", "model.decoder.num_layers=1"),
        *(f"model.{name}.embed_dims={WIDTH}" for name in attentions),
        *(f"model.{name}.num_heads=1" for name in attentions),
        *(f"model.{name}.ffn_cfg.embed_dims={WIDTH}" for name in layers),
        *(f"model.{name}.ffn_cfg.feedforward_channels={WIDTH}" for name in layers),
        *("train_cfg.max_iters=4", "train_cfg.val_interval=2", "randomness.seed=0"),
        *("default_hooks.checkpoint.interval=2", "train_dataloader.num_workers=0"),
    ]


SHARED = ("encoder.layer_cfg.self_attn_cfg", "decoder.layer_cfg.cross_attn_cfg")
DETECTOR = [
    *narrowed(*SHARED, "decoder.layer_cfg.self_attn_cfg"),
    *("model.backbone.stage_blocks=(1,1,1)", "model.neck.in_channels=[16,32]"),
    *(f"model.bbox_head.embed_dims={WIDTH}", "model.num_queries=6", "model.test_cfg.max_per_img=5"),
]
TRACKER = [
    *narrowed(*SHARED),
    *("model.backbone.stage_blocks=(1,1,1,1)", "model.neck.in_channels=[4,8,16]"),
    *(f"model.{name}={WIDTH}" for name in ("fusion.out_channels", "bbox_head.hidden_channels")),
    *(f"model.detection_queries.hidden_dims={WIDTH}", "model.test_cfg.max_per_img=5"),
    *(f"model.{name}_thr=0" for name in ("test_cfg.score", "tracker.score", "tracker.birth")),
]
# A tracker has no validation split only in data of COCO's format.
RUNS = {
    "detector": ("dab_detr_finetune", "stills", DETECTOR),
    "detector_without_val": ("dab_detr_finetune", "stills_without_val", DETECTOR),
    "tracker": ("transcenter_finetune", "clips", TRACKER),
    "tracker_without_val": ("transcenter_finetune", "stills_without_val", TRACKER),
}


def command(name, data=Path("data")):
    config, folder, options = RUNS[name]
    flags = ["--data", str(data / folder), "--work-dir", name, "--short-side=48"]
    return ["train", config, *flags, "--cfg-options", *options]


def findings(checkpoint, config=None):
    frames = sorted(Path("data/clips/val/b/img1").iterdir())
    if "detector" in str(checkpoint):
        found = dab_mm.Detector(checkpoint, config)(frames)
    else:  # so brief a training makes no tracks, so these are the peaks
        tracked = map(dab_mm.Tracker(checkpoint, config).update, frames)
        found = [tracks.frame for tracks in tracked]
    boxes = (each.boxes if hasattr(each, "boxes") else each.corners for each in found)
    return [[box.tolist(), each.scores.tolist()] for box, each in zip(boxes, found, strict=True)]


def interrupted(loop, batch, run_iter=IterBasedTrainLoop.run_iter):
    if loop.iter == 2:
        raise KeyboardInterrupt
    run_iter(loop, batch)


if __name__ == "__main__":
    for folder, splits in dict(stills=("train", "val"), stills_without_val=("train",)).items():
        for seed, split in enumerate(splits):
            write_shapes(Path("data", folder), split, 2, seed)
    for seed, clip in enumerate(["train/a", "val/b"]):
        write_moving_shapes(Path("data/clips", clip), 2, seed)

    pytest.MonkeyPatch().setattr(IterBasedTrainLoop, "run_iter", interrupted)
    expected = {}
    for name, (config, *_) in RUNS.items():
        with pytest.raises(SystemExit, match="130"):
            main(command(name))
        # The release needs the other run's config for a checkpoint without a validation split.
        with_val = Path(name.removesuffix("_without_val"), f"{config}.py")
        expected[name] = findings(Path(name, "iter_2.pth"), with_val)
    for logs in Path().glob("*/20*"):
        shutil.rmtree(logs)
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(sys.argv[1], "w:xz") as archive:
        for name in [*RUNS, "data", "expected.json"]:
            archive.add(name)
