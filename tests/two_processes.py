"""Run by each process of `test_processes.py`: saves its gradients and its scores."""

import gc
import pickle
import sys
from pathlib import Path

import dab_mm  # noqa: F401

# isort: split
import pytest
import torch
from mmengine import Config
from shortcuts import skip_chores

from dab_mm.commands.running import test, train
from dab_mm.training.config import Options


def gradients_and_scores(cfg, options, checkpoint, out):
    """After one step at rate zero, AdamW's first moments are a tenth of the gradients."""
    cfg.load_from = str(checkpoint)
    runner = train(cfg, options)
    state = runner.optim_wrapper.optimizer.state
    gradients = {
        n: 10 * state[p]["exp_avg"] for n, p in runner.model.named_parameters() if p in state
    }
    gradients = {name.removeprefix("module."): value for name, value in gradients.items()}
    scores = test(cfg, checkpoint, options, out)
    return gradients, {name: value for name, value in scores.items() if "/" in name}


def freeze_batch_norm(module, inputs):
    if isinstance(module, torch.nn.BatchNorm2d):
        module.eval()


def save_results(launcher, folder):
    cfg = Config.fromfile(folder / "config.py", format_python_code=False)
    options = Options(launcher=launcher, work_dir=folder / launcher)
    cfg.train_dataloader.batch_size = 2 if launcher == "none" else 1
    out = None if "tracker" in cfg.model else folder / f"{launcher}.pkl"
    with torch.nn.modules.module.register_module_forward_pre_hook(freeze_batch_norm):
        results = gradients_and_scores(cfg, options, folder / "model.pth", out)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        (folder / f"{launcher}.results").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    launcher, *folders = sys.argv[1:]
    skip_chores(pytest.MonkeyPatch())
    gc.disable()
    for folder in map(Path, folders):
        save_results(launcher, folder)
