"""Two CPU processes on loopback against one, under torchrun and under Slurm's variables."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same_gradients, small_config
from torch.testing import assert_close
from two_processes import save_results

from dab_mm import Detector, Tracker
from dab_mm.data.images import images_in
from dab_mm.data.shapes import write_moving_shapes
from dab_mm.training.data_folder import use_data_folder

SCRIPT = str(Path(__file__).with_name("two_processes.py"))
FAMILIES = ["dab_detr_r50", "dab_deformable_detr_r50", "transcenter_demo"]


def write_images(data, shapes, checkpoint):
    """To train on, an image with one box and one with none. To score, the model's own boxes."""
    shutil.copytree(shapes, data)
    train, val = (
        json.loads((data / f"annotations/{s}.json").read_text()) for s in ("train", "val")
    )
    train.update(images=train["images"][:2], annotations=train["annotations"][:1])
    val.update(images=val["images"][:3], annotations=[])
    for image in val["images"]:
        found = Detector(checkpoint)(data / "images" / image["file_name"])
        (x, y, right, bottom), label = found.boxes[2].tolist(), int(found.labels[2])
        box = dict(image_id=image["id"], category_id=label + 1, bbox=[x, y, right - x, bottom - y])
        val["annotations"].append(box)
    for split, coco in dict(train=train, val=val).items():
        (data / f"annotations/{split}.json").write_text(json.dumps(coco))


def write_clips(data, checkpoint):
    """The same for a tracker, with one clip to score, so that a process gets none."""
    for seed, (name, length) in enumerate({"train/a": 1, "train/b": 1, "val/c": 3}.items()):
        write_moving_shapes(data / name, length, seed)
    (data / "train/b/gt/gt.txt").write_text("")
    tracker, rows = Tracker(checkpoint), []
    for number, tracks in enumerate(map(tracker.update, images_in(data / "val/c/img1")), 1):
        x, y, right, bottom = tracks.boxes[0]
        rows.append(f"{number},1,{x},{y},{right - x},{bottom - y},1,{tracks.labels[0] + 1},1\n")
    (data / "val/c/gt/gt.txt").write_text("".join(rows))


def prepare(name, folder, shapes, checkpoint):
    cfg = small_config(name)
    if "tracker" in cfg.model:
        write_clips(folder / "data", checkpoint)
        steps = cfg.train_dataloader.dataset.pipeline[0].transforms
        steps[2:] = [dict(type="dab_mm.Letterbox", scale=(64, 64), perturbation=0)]
        cfg.model.train_cfg.noise = dict(jitter=0, omitted=0, doubled=0)
    else:
        write_images(folder / "data", shapes, checkpoint)
        cfg.train_dataloader.dataset.pipeline = cfg.test_dataloader.dataset.pipeline
    use_data_folder(cfg, folder / "data")
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=1)
    cfg.optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=0.0))
    cfg.param_scheduler, cfg.log_level, cfg.log_processor.by_epoch = None, "ERROR", False
    for stage in ("train", "val", "test"):
        cfg[f"{stage}_dataloader"].num_workers = 0
    cfg.dump(folder / "config.py")
    shutil.copy(checkpoint, folder / "model.pth")


@pytest.fixture(scope="module")
def folders(checkpoints, shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    for name in FAMILIES:
        prepare(name, root / name, shapes, checkpoints(name))
        save_results("none", root / name)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])

    def start(launcher, *prefix, **variables):
        command = [sys.executable, *prefix, SCRIPT, launcher, *FAMILIES]
        return subprocess.Popen(
            command, cwd=root, env=os.environ | variables | {"OMP_NUM_THREADS": "1"}
        )

    def wait(*processes):
        try:
            assert [process.wait(240) for process in processes] == [0] * len(processes)
        finally:
            for process in processes:
                process.terminate()

    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    wait(start("pytorch", *torchrun, f"--master-port={port}"))
    slurm = dict(SLURM_NTASKS="2", SLURM_NODELIST="here", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    wait(*(start("slurm", **slurm, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"))
    return root


@pytest.mark.parametrize("launcher", ["pytorch", "slurm"])
@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_and_scores_equal_one_processs(folders, name, launcher):
    (gradients, scores), (expected_gradients, expected_scores) = (
        pickle.loads((folders / name / f"{run}.results").read_bytes()) for run in (launcher, "none")
    )
    assert_same_gradients(gradients, expected_gradients)
    assert scores == expected_scores
    assert (scores.get("coco/bbox_mAP") or scores["motchallenge-metric/HOTA"]) > 0


def test_predictions_are_written_once_for_each_image(folders):
    found, expected = (
        [sample["pred_instances"] for sample in pickle.loads(path.read_bytes())]
        for path in (folders / f"dab_detr_r50/{run}.pkl" for run in ("pytorch", "none"))
    )
    assert len(found) == 3
    assert_close(found, expected)
