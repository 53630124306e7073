"""``dab-mm train`` and ``dab-mm test``: MMDetection's flags, and a few more."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dab_mm.cli.shared import CHECKPOINT_HELP, add_import, add_val_share, count
from dab_mm.errors import InputError

if TYPE_CHECKING:
    from dab_mm.training.config import Options


def add_train_arguments(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        help="a config's file or name, or a checkpoint to fine-tune; default: chosen for the data",
    )
    add("--minutes", type=float, metavar="N", help="the time to take; default: 12, or a config's")
    add("--classes", nargs="+", metavar="NAME", help="train on only these classes of the data")
    add("--auto-scale-lr", action="store_true", help="scale the rate with the total batch size")
    add("--resume", nargs="?", const="auto", help="from this checkpoint, or from the latest")
    parser.set_defaults(run=run_train)


def add_test_arguments(parser: ArgumentParser) -> None:
    _add_shared_arguments(parser)
    add = parser.add_argument
    add("config", help="a file, or the name of one of ours, such as dab_detr_r50")
    add("checkpoint", help=CHECKPOINT_HELP)
    add("--out", type=Path, help="write the predictions to this .pkl file")
    add("--show", action="store_true", help="show the predictions in a window")
    add("--show-dir", help="draw the predictions into WORK_DIR/TIME/SHOW_DIR")
    add("--wait-time", type=float, default=2, help="seconds for which --show shows an image")
    add("--tta", action="store_true", help="use test-time augmentation, by default a flip")
    parser.set_defaults(run=run_test)


def _add_shared_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="COCO, YOLO, Pascal VOC or MOTChallenge data, or a video: sets paths and classes",
    )
    add_val_share(parser)
    add("--work-dir", help="for logs and checkpoints; default: work_dirs/CONFIG or DATA")
    add("--short-side", type=count, metavar="N", help="scale all image sizes; tests get side N")
    add("--precision", choices=["fp32", "bf16"], help="on any device; default: the config's")
    add("--max-detections", type=count, metavar="N", help="to report and to score, in an image")
    add("--amp", action="store_true", help="float16 on a GPU, bfloat16 on a CPU or Apple's GPU")
    add(
        "--cfg-options",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="override settings, such as train_cfg.max_iters, train_dataloader.batch_size or "
        "optim_wrapper.optimizer.lr",
    )
    add_import(parser)
    add("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    add("--local_rank", "--local-rank", type=int, default=0, help="set by the launcher")


def run_train(arguments: Namespace) -> None:
    from dab_mm.commands.conclusion import conclude
    from dab_mm.commands.running import train

    names = ("minutes", "classes", "auto_scale_lr")
    options = _options(arguments, **{name: getattr(arguments, name) for name in names})
    runner = train(arguments.model, options, arguments.resume)
    if summary := conclude(runner):
        print(summary)


def run_test(arguments: Namespace) -> None:
    from mmdet.engine.hooks.utils import trigger_visualization_hook

    from dab_mm.commands.running import test
    from dab_mm.config_files import read_config

    if arguments.out and arguments.out.suffix not in (".pkl", ".pickle"):
        raise InputError(f"{arguments.out}: --out takes a .pkl file")
    config = read_config(arguments.config)
    if arguments.show or arguments.show_dir:
        trigger_visualization_hook(config, arguments)
    test(config, arguments.checkpoint, _options(arguments, tta=arguments.tta), arguments.out)


def _options(arguments: Namespace, **more: Any) -> "Options":
    from mmengine import DictAction

    from dab_mm.training.config import Options

    os.environ.setdefault("LOCAL_RANK", str(arguments.local_rank))
    under_torchrun = arguments.launcher == "none" and "TORCHELASTIC_RUN_ID" in os.environ
    if malformed := [option for option in arguments.cfg_options if "=" not in option]:
        raise InputError(f"--cfg-options takes KEY=VALUE, not {malformed[0]}")
    DictAction([], "overrides")(None, arguments, arguments.cfg_options)
    return Options(
        data=arguments.data,
        val_share=arguments.val_share,
        work_dir=arguments.work_dir,
        short_side=arguments.short_side,
        max_detections=arguments.max_detections,
        precision=arguments.precision,
        amp=arguments.amp,
        launcher="pytorch" if under_torchrun else arguments.launcher,
        overrides=arguments.overrides,
        **more,
    )
