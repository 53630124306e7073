"""``dab-mm train`` and ``dab-mm test``: MMDetection's flags, and a few more."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from dab_mm.cli.shared import CHECKPOINT_HELP, count
from dab_mm.errors import InputError

if TYPE_CHECKING:
    from mmengine import Config

# What other trainers call them. At the top of a config, nothing would read these.
_MEANT = {
    **dict.fromkeys(["epochs", "max_epochs", "max_iters"], "train_cfg.max_epochs or .max_iters"),
    **dict.fromkeys(["lr", "lr0"], "optim_wrapper.optimizer.lr"),
    **dict.fromkeys(["batch", "batch_size"], "train_dataloader.batch_size"),
    "imgsz": "--short-side",
    "seed": "randomness.seed",
}


def add_train_arguments(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    add = parser.add_argument
    add("--auto-scale-lr", action="store_true", help="scale the rate with the total batch size")
    add("--resume", nargs="?", const="auto", help="from this checkpoint, or from the latest")
    parser.set_defaults(run=run_train)


def add_test_arguments(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    add = parser.add_argument
    add("checkpoint", help=CHECKPOINT_HELP)
    add("--out", type=Path, help="write the predictions to this .pkl file")
    add("--show", action="store_true", help="show the predictions in a window")
    add("--show-dir", help="draw the predictions into WORK_DIR/TIME/SHOW_DIR")
    add("--wait-time", type=float, default=2, help="seconds for which --show shows an image")
    add("--tta", action="store_true", help="use test-time augmentation, by default a flip")
    parser.set_defaults(run=run_test)


def _add_shared_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("config", help="a file, or the name of one of ours, such as dab_detr_r50")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="COCO-style or MOTChallenge data: sets paths and classes",
    )
    add("--work-dir", help="for logs and checkpoints; default: work_dirs/CONFIG")
    add("--short-side", type=count, metavar="N", help="scale all image sizes; tests get side N")
    add("--precision", choices=["fp32", "bf16"], help="on any device; default: the config's")
    add("--max-detections", type=count, metavar="N", help="to report and to score, in an image")
    add("--amp", action="store_true", help="float16 on a GPU, bfloat16 on a CPU")
    add(
        "--cfg-options",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="override settings, such as train_cfg.max_iters, train_dataloader.batch_size or "
        "optim_wrapper.optimizer.lr",
    )
    add("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    add("--local_rank", "--local-rank", type=int, default=0, help="set by the launcher")


def run_train(options: Namespace) -> None:
    from dab_mm.apis.finetune import conclude
    from dab_mm.apis.running import train

    cfg = _config_from(options)
    if options.auto_scale_lr:
        if "base_batch_size" not in cfg.get("auto_scale_lr", {}):
            raise InputError(
                f"{options.config}: --auto-scale-lr needs auto_scale_lr.base_batch_size"
            )
        cfg.auto_scale_lr.enable = True
    runner = train(cfg, options.resume)
    if summary := conclude(runner):
        print(summary)


def run_test(options: Namespace) -> None:
    from mmdet.engine.hooks.utils import trigger_visualization_hook

    from dab_mm.apis.running import test

    if options.out and options.out.suffix not in (".pkl", ".pickle"):
        raise InputError(f"{options.out}: --out takes a .pkl file")
    cfg = _config_from(options)
    if options.show or options.show_dir:
        trigger_visualization_hook(cfg, options)
    test(cfg, options.checkpoint, options.tta, options.out)


def _config_from(options: Namespace) -> "Config":
    from mmengine import DictAction

    from dab_mm.apis import config_edits, data_edits, finetune
    from dab_mm.config_files import read_config

    os.environ.setdefault("LOCAL_RANK", str(options.local_rank))
    cfg = read_config(options.config)
    under_torchrun = options.launcher == "none" and "TORCHELASTIC_RUN_ID" in os.environ
    cfg.launcher = "pytorch" if under_torchrun else options.launcher
    if options.short_side:
        config_edits.set_short_side(cfg, options.short_side)
    if options.data:
        data_edits.use_data_folder(cfg, options.data)
        if cfg.pop("plan_for_data", False):
            finetune.plan(cfg, options.short_side)

    if malformed := [option for option in options.cfg_options if "=" not in option]:
        raise InputError(f"--cfg-options takes KEY=VALUE, not {malformed[0]}")
    DictAction([], "overrides")(None, options, options.cfg_options)
    if unread := [key for key in options.overrides if key in _MEANT and key not in cfg]:
        meant = "; ".join(f"for {key}, use {_MEANT[key]}" for key in unread)
        raise InputError(f"--cfg-options don't fit {options.config}: {meant}")
    try:
        cfg.merge_from_dict(options.overrides)
    except (KeyError, TypeError) as error:
        raise InputError(f"--cfg-options don't fit {options.config}: {error}") from error

    if options.max_detections:
        config_edits.set_max_detections(cfg, options.max_detections)
    if options.precision:
        config_edits.set_precision(cfg, options.precision)
    if options.amp:
        config_edits.use_mixed_precision(cfg)
    default_work_dir = str(Path("work_dirs", Path(options.config).stem))
    cfg.work_dir = options.work_dir or cfg.get("work_dir") or default_work_dir
    return cfg
