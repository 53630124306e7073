"""The ``dab-mm`` command. Heavy imports wait until a command runs, so that ``--help`` is quick."""

import argparse
import sys
from collections.abc import Sequence

from dab_mm.cli import convert, demo, detect, evaluate, export, running, stock, track
from dab_mm.cli.signals import exit_status, sigterm_as_interrupt
from dab_mm.cli.version import VersionAction
from dab_mm.compat import require_opencv, require_stack
from dab_mm.compat.frozen_stack import freeze_stack
from dab_mm.compat.optional_imports import skip_optional_imports
from dab_mm.data.urls import without_secrets
from dab_mm.errors import InputError
from dab_mm.own_parts import import_parts

# These import PyTorch and MMDetection only if they are given a checkpoint.
_LIGHT_COMMANDS = (detect.run, track.run, evaluate.run)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "dab-mm", description="DAB-DETR and TransCenter for MMDetection."
    )
    parser.add_argument(
        "--version", action=VersionAction, nargs=0, help="show the stack and back ends"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, add_arguments, summary in (
        (
            "demo",
            demo.add_arguments,
            "train and score a small detector and tracker on drawn shapes",
        ),
        ("train", running.add_train_arguments, "train a detector or a tracker"),
        (
            "test",
            running.add_test_arguments,
            "score a checkpoint with COCO or MOTChallenge metrics",
        ),
        ("detect", detect.add_arguments, "find objects in images, folders and videos"),
        (
            "track",
            track.add_arguments,
            "follow objects through videos, frames, streams or a camera",
        ),
        ("eval", evaluate.add_arguments, "score result files, or a model, against ground truth"),
        ("export", export.add_arguments, "write a checkpoint as ONNX"),
        ("convert", convert.add_arguments, "write a foreign checkpoint as one of ours"),
        ("stock", stock.add_arguments, "run one of MMDetection's own tools"),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(map(without_secrets, unknown))}")
    try:
        with sigterm_as_interrupt():
            owns_process = arguments is None
            freeze_stack(owns_process)
            own_parts = getattr(options, "imports", ())
            if own_parts or options.run not in _LIGHT_COMMANDS:
                require_stack()
            elif owns_process:
                skip_optional_imports()
            require_opencv()
            import_parts(own_parts)
            options.run(options)
    except (InputError, FloatingPointError, OSError) as error:
        # A data loader puts its worker's traceback in front of the message.
        sys.exit(f"dab-mm: {str(error).split('dab_mm.errors.InputError: ')[-1].strip()}")
    except KeyboardInterrupt as interrupt:
        sys.exit(exit_status(interrupt))
