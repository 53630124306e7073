"""Runs that count epochs, and are resumed, run out of disk or turn to NaN."""

import errno
import multiprocessing
from pathlib import Path

import pytest
import torch
from helpers import small_config
from torch.testing import assert_close

from dab_mm import load_model
from dab_mm.cli import main
from dab_mm.commands import running
from dab_mm.training.config import Options
from dab_mm.training.data_folder import use_data_folder

FORK = multiprocessing.get_context("fork")


def config(name, data, work_dir, epochs, workers=0):
    cfg = small_config(name)
    use_data_folder(cfg, data)
    cfg.work_dir, cfg.log_level, cfg.randomness = str(work_dir), "ERROR", dict(seed=None)
    cfg.train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=epochs)
    cfg.param_scheduler = [dict(type="ExponentialLR", gamma=0.9, end=10**9)]
    cfg.train_dataloader.update(
        batch_size=4, num_workers=workers, sampler=dict(type="DefaultSampler")
    )
    cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    cfg.default_hooks.checkpoint = dict(type="CheckpointHook", interval=1, max_keep_ckpts=1)
    cfg.log_processor.by_epoch = True
    return cfg


def train(cfg, resume=None):
    return running.train(cfg, Options(), resume)


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def train_on_one_thread(cfg):
    torch.set_num_threads(1)
    train(cfg, resume="auto")


def finish(cfg):
    (process := FORK.Process(target=train_on_one_thread, args=(cfg,))).start()
    process.join(200)
    assert process.exitcode == 0


def test_a_tracker_with_workers_resumes_to_the_same_weights(moving_shapes, tmp_path):
    for run, epochs in (("a", 1), ("a", 3), ("b", 3)):
        cfg = config("transcenter_demo", moving_shapes, tmp_path / run, epochs, workers=2)
        cfg.randomness.seed = 5
        finish(cfg)
    assert_close(*(weights(tmp_path / f"{run}/epoch_3.pth") for run in "ab"), atol=0, rtol=0)
    assert [path.name for path in tmp_path.glob("a/*.pth")] == ["epoch_3.pth"]


def test_a_full_disk_leaves_the_last_checkpoint(shapes, tmp_path, monkeypatch):
    def put(backend, data, path):
        Path(path).write_bytes(data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    train(config("dab_detr_r50", shapes, tmp_path, 1))
    config("dab_detr_r50", shapes, tmp_path, 2).dump(tmp_path / "two.py")
    with monkeypatch.context() as full, pytest.raises(SystemExit, match=r"No space.*epoch_2\.pth"):
        full.setattr("mmengine.fileio.LocalBackend.put", put)
        main(["train", str(tmp_path / "two.py"), "--resume"])
    assert [path.name for path in tmp_path.rglob("*.pth")] == ["epoch_1.pth"]
    main(["train", str(tmp_path / "two.py"), "--resume"])
    assert weights(tmp_path / "epoch_2.pth")


def test_the_best_checkpoint_goes_only_after_a_better_one_is_whole(shapes, tmp_path, monkeypatch):
    def put(backend, data, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    cfg = config("dab_detr_r50", shapes, tmp_path, 1)
    cfg.default_hooks.checkpoint.update(save_best="score", rule="greater")
    runner = train(cfg)
    (hook,) = (hook for hook in runner.hooks if hasattr(hook, "save_best"))
    for runner.train_loop._epoch in (2, 3):
        hook.after_val_epoch(runner, dict(score=runner.epoch))
    runner.train_loop._epoch = 4
    monkeypatch.setattr("mmengine.fileio.LocalBackend.put", put)
    with pytest.raises(OSError, match="No space"):
        hook.after_val_epoch(runner, dict(score=4))
    assert [path.name for path in tmp_path.glob("best*")] == ["best_score_epoch_3.pth"]


@pytest.mark.parametrize("name", ["dab_detr_r50", "transcenter_demo"])
@pytest.mark.parametrize(
    "step, cause", [(3, r"iteration 4, .*\.png"), (4, "weights are not finite")]
)
def test_nan_stops_the_run_and_spares_the_checkpoint(
    name, step, cause, request, tmp_path, monkeypatch
):
    data = request.getfixturevalue("shapes" if "detr" in name else "moving_shapes")

    def spoil(hook, runner, *arguments, **keywords):
        if runner.iter + 1 == step:
            runner.model.neck.convs[0].conv.weight.data.fill_(torch.nan)

    monkeypatch.setattr("mmengine.hooks.DistSamplerSeedHook.after_train_iter", spoil)
    with pytest.raises(FloatingPointError, match=cause):
        train(config(name, data, tmp_path, 2))
    (kept,) = tmp_path.glob("*.pth")
    assert all(weight.isfinite().all() for weight in load_model(kept).parameters())
