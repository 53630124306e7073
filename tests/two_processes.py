"""Run by each process of `test_processes.py`: saves its gradients and its scores."""

import pickle
import sys
from pathlib import Path
from unittest.mock import patch

import dab_mm  # noqa: F401

# isort: split
import torch
from mmengine import Config

from dab_mm.apis.running import test, train


def gradients_and_scores(cfg, checkpoint, out):
    """After one step at rate zero, AdamW's first moments are a tenth of the gradients."""
    cfg.load_from = str(checkpoint)
    runner = train(cfg.copy())
    state = runner.optim_wrapper.optimizer.state
    gradients = {
        n: 10 * state[p]["exp_avg"] for n, p in runner.model.named_parameters() if p in state
    }
    gradients = {name.removeprefix("module."): value for name, value in gradients.items()}
    scores = test(cfg, checkpoint, out=out)
    return gradients, {name: value for name, value in scores.items() if "/" in name}


def freeze_batch_norm(module, inputs):
    if isinstance(module, torch.nn.BatchNorm2d):
        module.eval()


if __name__ == "__main__":
    torch.nn.modules.module.register_module_forward_pre_hook(freeze_batch_norm)
    patch("mmengine.config.config.FormatCode", lambda text, **style: (text, False)).start()
    launcher, *folders = sys.argv[1:]
    for folder in map(Path, folders):
        cfg = Config.fromfile(folder / "config.py")
        cfg.launcher, cfg.work_dir = launcher, str(folder / launcher)
        cfg.train_dataloader.batch_size = 2 if launcher == "none" else 1
        out = None if "tracker" in cfg.model else folder / f"{launcher}.pkl"
        results = gradients_and_scores(cfg, folder / "model.pth", out)
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            (folder / f"{launcher}.results").write_bytes(pickle.dumps(results))
