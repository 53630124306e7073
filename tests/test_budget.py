"""`--minutes`: the plan that it makes, and that the plan is kept."""

import pytest
import torch
from helpers import saved, small_config
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config
from mmengine.runner import IterBasedTrainLoop

from dab_mm.commands.running import train
from dab_mm.config_files import read_config
from dab_mm.training import budget, preparing
from dab_mm.training.budget import Timing, fit_into
from dab_mm.training.config import Options
from dab_mm.training.preparing import training_config

RECIPE = read_config("_base_/finetune").to_dict()


@given(st.floats(5, 600), st.floats(0.01, 5), st.floats(0, 30))
def test_the_plan_fills_most_of_the_time_and_no_more(minutes, step, validation):
    cfg = Config(RECIPE).copy()
    cfg.train_cfg = dict(RECIPE["train_cfg"], val_begin=0)
    fit_into(minutes, cfg, Timing(10, step, validation), overridden=(), may_grow=True)
    steps, interval = cfg.train_cfg.max_iters, cfg.train_cfg.val_interval
    passes = 1 + len([*range(interval, steps, interval), steps])
    seconds = 10 + steps * step + passes * validation
    assert 0.8 * 60 * minutes < seconds < 60 * minutes


def test_the_default_time_only_shortens_a_run_and_the_users_settings_stay():
    for step, steps in [(0.01, 1000), (2.0, 310)]:
        cfg = read_config("_base_/finetune")
        fit_into(12, cfg, Timing(10, step, 0), {"train_cfg.val_interval"}, may_grow=False)
        assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (steps, 250)


def test_steps_are_timed_by_the_clock(shapes, monkeypatch):
    clock = [0.0]

    def taking(seconds):
        def step(*arguments):
            clock[0] += seconds
            return {"loss": torch.zeros(())}

        return step

    monkeypatch.setattr(budget, "monotonic", lambda: clock[0])
    monkeypatch.setattr(preparing, "monotonic", lambda: clock[0])
    monkeypatch.setattr("mmengine.model.BaseModel.train_step", taking(0.5))
    monkeypatch.setattr("mmengine.model.BaseModel.val_step", taking(0.25))
    cfg = training_config(small_config("dab_detr_r50"), Options(data=shapes, minutes=2))
    assert cfg.budget.timing == dict(setup=clock[0], step=0.5, validation=4 * 0.25)
    assert 150 < cfg.train_cfg.max_iters < 200 and "max_epochs" not in cfg.train_cfg
    assert cfg.param_scheduler[-1].type == "CosineAnnealingLR"


@pytest.mark.current_stack
def test_a_timed_run_resumes_and_repeats(checkpoints, shapes, tmp_path, monkeypatch):
    step_times = iter([3.0, 3.0])  # a third timing would fail
    monkeypatch.setattr(preparing, "time_run", lambda *_: Timing(1, next(step_times), 0.1))
    monkeypatch.setattr("dab_mm.training.loop.REMEMBERED_IMAGES", 4)
    overrides = {"randomness.seed": 0, "train_cfg.echoes": 3, "train_cfg.val_interval": 8}

    def run(model, folder, resume=None, **more):
        options = Options(data=shapes, work_dir=tmp_path / folder, overrides=overrides, **more)
        return train(model, options, resume)

    def interrupted(loop, batch, run_iter=IterBasedTrainLoop.run_iter):
        if loop.iter == 4:
            raise KeyboardInterrupt
        run_iter(loop, batch)

    assert run(checkpoints("dab_dinov2_finetune"), "whole", minutes=0.82).max_iters == 8
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(IterBasedTrainLoop, "run_iter", interrupted)
        run(checkpoints("dab_dinov2_finetune"), "resumed", minutes=0.82)
    run(checkpoints("dab_dinov2_finetune"), "resumed", resume="auto")
    run(tmp_path / "whole/finetune.py", "repeated")

    expected = saved(tmp_path / "whole/iter_8.pth")["state_dict"]
    for folder in ("resumed", "repeated"):
        found = saved(tmp_path / folder / "iter_8.pth")["state_dict"]
        assert all(torch.equal(tensor, found[name]) for name, tensor in expected.items())
