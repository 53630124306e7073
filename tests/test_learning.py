"""A detector and a tracker learn, when the commands train, run and score them.

To be quick, each is scored on the few pictures that it was trained on. So these tests show that
the targets, the losses, the optimiser and the decoding agree, and not that a model generalises.
The thresholds leave room for other seeds, with which AP is over 70 and HOTA over 75.
"""

import io
import json
from contextlib import redirect_stdout

import pytest

from dab_mm.cli import main
from dab_mm.data.shapes import write_moving_shapes, write_shapes

UNTRAINED = {"train_cfg.max_iters": 1, "optim_wrapper.optimizer.lr": 0.0}
DETECTOR = {
    "model.num_queries": 8,
    "train_cfg.max_iters": 300,
    "train_dataloader.batch_size": 4,
    "train_dataloader.dataset.pipeline.2.prob": 0.0,  # no flips
    "optim_wrapper.optimizer.lr": 3e-3,
    "param_scheduler.0.end": 10,  # of the warm-up
}
TRACKER = {
    "train_cfg.max_iters": 120,
    "train_dataloader.batch_size": 2,
    "param_scheduler.0.end": 10,
}


def run(*words):
    main(list(map(str, words)))


def trained(config, data, work_dir, settings):
    options = [f"{path}={value}" for path, value in settings.items()]
    run("train", config, "--data", data, "--work-dir", work_dir, "--cfg-options", *options)
    return work_dir / "model.pth"


def scores(truth, results):
    with redirect_stdout(io.StringIO()) as printed:
        run("eval", truth, results, "--json")
    return json.loads(printed.getvalue())


@pytest.mark.current_stack
def test_a_detector_learns(tmp_path):
    write_shapes(data := tmp_path / "data", "train", 4, seed=0)

    def scores_after(settings, folder):
        checkpoint = trained("dab_detr_demo", data, folder, settings)
        run("detect", checkpoint, data / "images", "--out", folder / "found", "--no-pictures")
        return scores(data / "annotations/train.json", folder / "found")

    assert scores_after(DETECTOR | UNTRAINED, tmp_path / "untrained")["AP"] < 5
    assert scores_after(DETECTOR, tmp_path / "trained")["AP"] > 40


@pytest.mark.current_stack
def test_a_tracker_learns(tmp_path):
    data = tmp_path / "data"
    for split in ("train", "val"):  # without val/, half of the clip would be held out
        write_moving_shapes(data / split / "clip", 8, seed=0)

    def scores_after(settings, folder):
        checkpoint = trained("transcenter_demo", data, folder, settings)
        run("track", checkpoint, data / "train/clip", "--out", folder / "tracked", "--no-video")
        return scores(data / "train/clip", folder / "tracked")

    assert scores_after(TRACKER | UNTRAINED, tmp_path / "untrained")["HOTA"] < 5
    learned = scores_after(TRACKER, tmp_path / "trained")
    assert learned["HOTA"] > 50 and learned["IDF1"] > 70
