"""Arguments and endings that several commands have."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dab_mm.cli.signals import exit_status
from dab_mm.errors import InputError, require_score_threshold

CHECKPOINT_HELP = "ours, the authors', MMDetection's, a Hugging Face folder, or hf://OWNER/NAME"
CONFIG_HELP = "needed where the checkpoint neither stores nor implies one"


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def score(text: str) -> float:
    try:
        require_score_threshold(float(text))
    except InputError as error:
        raise ArgumentTypeError(error) from None
    return float(text)


def add_val_share(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--val-share",
        type=float,
        metavar="SHARE",
        help="of the images, held out where the data has no validation split; default: 0.2",
    )


def add_import(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        action="append",
        dest="imports",
        default=[],
        metavar="MODULE",
        help="a module's name or .py file, which registers parts of your own; may be repeated",
    )


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--classes", nargs="+", metavar="NAME", help="report only these")
    add("--config", help=CONFIG_HELP)
    add("--device", help="such as cpu or cuda:1; default: a GPU, if there is one")
    add("--precision", choices=["fp32", "bf16"], default="fp32")
    add(
        "--short-side",
        type=count,
        metavar="N",
        help="resize images to this short side; default: the size that the model was trained for",
    )
    add(
        "--tile",
        type=count,
        nargs="?",
        const=True,
        metavar="SIDE",
        help="search large images in overlapping tiles; default size: that of the training images",
    )
    add(
        "--runtime",
        choices=["openvino", "onnxruntime"],
        help="for an exported .onnx file; default: the installed one that suits the job",
    )
    add_import(parser)


def model_settings(options: Namespace) -> dict[str, Any]:
    names = ("checkpoint", "config", "device", "precision", "classes", "score_thr")
    return {name: getattr(options, name) for name in (*names, "short_side", "tile", "runtime")}


def finish(summary: str, written: Sequence[Path], faults: Sequence[BaseException]) -> None:
    """Say what was written and what went wrong, and exit with an error if anything did."""
    print(f"{summary}\nWrote {', '.join(map(str, written)) or 'nothing'}")
    for fault in faults:
        print(f"dab-mm: {str(fault) or 'interrupted'}", file=sys.stderr)
    if faults:
        interrupts = [fault for fault in faults if isinstance(fault, KeyboardInterrupt)]
        sys.exit(exit_status(interrupts[0]) if interrupts else 1)
