"""What `test_device.py` runs on each device: the commands, on a small model and a little data."""

import gc
import json
from contextlib import nullcontext
from copy import deepcopy
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import dab_mm

# isort: split
import cv2
import numpy as np
import pytest
import simulated_device
import torch
from helpers import build, grow_boxes, randomised, saved, shrunk, small_config
from mmengine.device import get_device
from mmengine.hooks import CheckpointHook
from shortcuts import skip_chores
from simulated_device import counting

from dab_mm.checkpoints import native
from dab_mm.cli import main
from dab_mm.commands import demo
from dab_mm.commands.running import train
from dab_mm.config_files import read_config
from dab_mm.data.config_parts import STAGES, dicts_in
from dab_mm.data.images import images_in
from dab_mm.data.media import open_media
from dab_mm.data.shapes import CLASSES, write_moving_shapes, write_shapes
from dab_mm.layers.network import BaseNetwork
from dab_mm.training.config import Options
from dab_mm.training.loop import seed_all
from dab_mm.training.runner import Runner

CLIP = "clips/val/c"
# These give each proposal the content of its rank, which rounding changes where scores nearly tie.
# So all ranks get the same.
CONTENT_BY_RANK = dict(
    dab_detr_finetune="content_embedding.weight", dino_r50="query_embedding.weight"
)


def start_simulation():
    simulated_device.install()
    skip_chores(pytest.MonkeyPatch())
    gc.freeze()  # or each collection would search all that is imported


def prepare(name, folder):
    """Write a config, weights and data. The truth to score is what the model finds on the CPU."""
    cfg, model = _config(name), folder / "model.pth"
    cfg.update(load_from=str(model), log_level="ERROR", randomness=dict(seed=0))
    cfg.dump(folder / "config.py")
    native.write(model, _weights(name, cfg), cfg.to_dict(), CLASSES)

    for seed, clip in enumerate(["clips/train/a", "clips/train/b", CLIP]):
        write_moving_shapes(folder / clip, 3 if clip == CLIP else 1, seed)
    if "tracker" in cfg.model:
        _write_own_tracks(model, folder / CLIP)
    else:
        _write_own_detections(model, folder / "stills")
    return Case(folder)


def _config(name):
    cfg = small_config(name)
    if name == "transcenter_r50_mot17":  # which `small_config` leaves at its full size
        shrunk(cfg, **{"neck.in_channels": [64, 128, 256], "neck.norm_cfg.num_groups": 4})
    if "depth" in (resnet := cfg.model.backbone):
        resnet.stage_blocks = (1,) * resnet.get("num_stages", 4)
    for part in dicts_in(cfg.model):  # the CPU's kernels draw other random numbers for dropout
        part.update(dict.fromkeys(part.keys() & {"dropout", "ffn_drop", "attn_drop"}, 0.0))
    cfg.model.test_cfg.max_per_img = 100  # or near ties would decide what is left out
    if name == "deformable_detr_r50_two_stage":  # and which tokens become proposals
        cfg.model.num_queries = 100
    # Or Adam would take a whole step along a gradient that is zero but for rounding.
    cfg.optim_wrapper.optimizer.eps = 1e-4
    for hook in cfg.get("custom_hooks", []):
        if hook.type == "EMAHook":
            hook.interval = 1
    cfg.default_hooks.checkpoint.update(interval=1, filename_tmpl="step_{}.pth")
    return cfg


def _weights(name, cfg):
    torch.manual_seed(0)
    weights = randomised(build(cfg)).state_dict()
    grow_boxes(weights)
    if name in CONTENT_BY_RANK:
        content = weights[CONTENT_BY_RANK[name]]
        content[1:] = content[0]
    return weights


def _write_own_detections(checkpoint, data):
    for seed, split in enumerate(["train", "val"]):
        write_shapes(data, split, 2, seed)
    truth = json.loads((path := data / "annotations/val.json").read_text())
    detector, truth["annotations"] = dab_mm.Detector(checkpoint), []
    for image in truth["images"]:
        found = detector(data / "images" / image["file_name"])
        for box, label in zip(_as_xywh(found.boxes), found.labels.tolist(), strict=True):
            truth["annotations"].append(dict(image_id=image["id"], category_id=label + 1, bbox=box))
    path.write_text(json.dumps(truth))


def _write_own_tracks(checkpoint, clip):
    tracker, rows = dab_mm.Tracker(checkpoint), []
    for frame, tracks in enumerate(map(tracker.update, images_in(clip / "img1")), 1):
        objects = zip(tracks.ids, _as_xywh(tracks.boxes), tracks.labels, strict=True)
        rows += [(frame, id, *box, 1, label + 1, 1) for id, box, label in objects]
    np.savetxt(clip / "gt/gt.txt", rows, "%g", ",")


def _as_xywh(corners):
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()


class Case:
    """The folder that `prepare` wrote."""

    def __init__(self, folder):
        self.config, self.checkpoint = folder / "config.py", folder / "model.pth"
        cfg = read_config(self.config)
        self.is_tracker = "tracker" in cfg.model
        self.data, self.clip = folder / ("clips" if self.is_tracker else "stills"), folder / CLIP
        self.first_frame = next(iter(images_in(self.clip / "img1")))
        self.counts_epochs = "max_epochs" in cfg.train_cfg

    def settings(self, steps):
        """An epoch is one step. The plan would choose other values for a GPU than for the CPU."""
        settings = {f"{stage}_dataloader.num_workers": 0 for stage in STAGES}
        settings |= {"train_dataloader.batch_size": 2, "train_cfg.val_interval": 1}
        if self.counts_epochs:
            return settings | {"train_cfg.max_epochs": steps}
        return settings | {"train_cfg.max_iters": steps, "train_cfg.echoes": 1}

    def train(self, work_dir, steps, *flags, **more):
        options = [f"{path}={value}" for path, value in (self.settings(steps) | more).items()]
        where = "--data", self.data, "--work-dir", work_dir, "--short-side=64"
        return run("train", self.config, *where, *flags, "--cfg-options", *options)


class Run(NamedTuple):
    losses: list[float]  # of each step
    scores: list[float]  # AP or HOTA, of the test, or else of each validation
    dtypes: set[torch.dtype]  # that the simulated device computed with


def run(*words):
    losses, scores, call_hook = [], [], Runner.call_hook

    def recording(runner, event, **arguments):
        if event == "after_train_iter":
            losses.append(arguments["outputs"]["loss"].item())
        if event == ("after_test_epoch" if words[0] == "test" else "after_val_epoch"):
            metrics = arguments["metrics"]
            scores.append(metrics.get("coco/bbox_mAP", metrics.get("motchallenge-metric/HOTA")))
        call_hook(runner, event, **arguments)

    with patch.object(Runner, "call_hook", recording), counting() as counts:
        main(list(map(str, words)))
    return Run(losses, scores, counts.dtypes)


class Results(NamedTuple):
    runs: dict[str, Run]  # by command
    moments: dict  # the optimiser's mean gradients, after the resumed step
    detections: np.ndarray  # rows of image, label, score and box
    tracks: np.ndarray  # rows of frame, label, score, box and id
    explanations: list[np.ndarray]


def run_commands(case, out, precision):
    """Train, resume, test, detect, track and explain, on the device that mmengine chooses."""
    flags = ["--amp"] if precision == "fp16" else ["--precision", precision]
    # From the usual scale, the first steps might be skipped, and so differ from the CPU's.
    scale = {"optim_wrapper.loss_scale.init_scale": 512.0} if precision == "fp16" else {}
    testing = case.config, case.checkpoint, "--data", case.data, "--work-dir", out / "test"
    runs = dict(
        train=case.train(out / "train", 1, *flags, **scale),
        resume=case.train(out / "train", 2, *flags, "--resume", **scale),
        test=run("test", *testing, *flags, "--cfg-options", "test_dataloader.num_workers=0"),
    )
    # These commands have no flag for float16, but a caller's autocast applies to them.
    flags = [] if precision == "fp16" else flags
    with torch.autocast(get_device(), torch.float16) if precision == "fp16" else nullcontext():
        explain = ["--explain"] * case.is_tracker
        # Which of two overlapping boxes of like score is the duplicate depends on rounding.
        every_box = "--score-thr=0", "--duplicate-iou=1", "--confirm-frames=1"
        runs["track"] = run(
            "track", case.checkpoint, case.clip, "--out", out, *flags, *explain, *every_box
        )
        if not case.is_tracker:
            images = case.clip / "img1"
            runs["detect"] = run(
                "detect", case.checkpoint, images, "--out", out / "found", *flags, "--explain"
            )

    last = saved(out / "train/step_2.pth")
    moments = {index: state["exp_avg"] for index, state in last["optimizer"]["state"].items()}
    tracks = np.loadtxt(out / "c.txt", delimiter=",")[:, [0, 7, 6, 2, 3, 4, 5, 1]]
    return Results(runs, moments, _detections(out), tracks, _explanations(out))


def _detections(out):
    if not (path := out / "found/detections.json").exists():
        return np.zeros((0, 7))
    found = json.loads(path.read_text())["annotations"]
    return np.array([[x["image_id"], x["category_id"], x["score"], *x["bbox"]] for x in found])


def _explanations(out):
    if (video := out / "c_explained.mp4").exists():
        return [frame for _, frame in open_media(video).frames]
    return [cv2.imread(str(path)) for path in sorted(out.glob("found/explanations/*"))]


def count_a_training_step(case, work_dir):
    """A second step's counts: up to the optimiser's step, and with the logs and hooks after it."""
    overrides = case.settings(1) | {"train_cfg.val_begin": 2}
    options = Options(case.data, work_dir=work_dir, short_side=64, overrides=overrides)
    runner = train(read_config(case.config), options)
    runner.hooks[:] = [hook for hook in runner.hooks if not isinstance(hook, CheckpointHook)]
    seed_all(0)
    batch = next(iter(runner.build_dataloader(runner.cfg.train_dataloader, seed=0)))
    so_far = []
    runner.optim_wrapper.optimizer.register_step_post_hook(
        lambda *_: so_far.append(deepcopy(counts))
    )
    runner.model.train()
    with counting() as counts:
        runner.train_loop.run_iter(*[0] * case.counts_epochs, batch)
    return so_far[0], counts


def count_a_tracked_frame(case):
    """From the frame's pixels to its tracks as arrays, once there are tracks to continue."""
    tracker = dab_mm.Tracker(case.checkpoint, score_thr=0)
    first, second, _ = images_in(case.clip / "img1")
    assert len(tracker.update(first))
    with counting() as counts:
        tracker.update(second)
    return counts


def train_through_overflows(case, work_dir):
    """In float16, the gradients of step 1 overflow, and so do the features of step 3."""
    steps, extract_feat = count(1), BaseNetwork.extract_feat

    def overflowing(model, images):
        is_trained = model.training and torch.is_grad_enabled()
        return extract_feat(model, 1e6 * images if is_trained and next(steps) == 3 else images)

    scale = dict(init_scale=2.0**30, backoff_factor=2.0**-30)
    settings = {"train_cfg.val_interval": 4}
    settings |= {f"optim_wrapper.loss_scale.{name}": value for name, value in scale.items()}
    with patch.object(BaseNetwork, "extract_feat", overflowing):
        return case.train(work_dir, 4, "--amp", **settings)


def fine_tune_for_a_moment(case, work_dir):
    """With the trial of the checkpoint and the timing of its steps, which precede the runner."""
    where = "--data", case.data, "--work-dir", work_dir, "--short-side=64"
    return run("train", case.checkpoint, *where, "--minutes=0.1")


def run_demo(out):
    few = dict(NUM_IMAGES=dict(train=8, val=8), CLIPS=dict(train=(2, 2), val=(1, 3)))
    with patch.multiple(demo, **few):
        return run("demo", "--out", out, "--iterations=2")
