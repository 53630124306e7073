"""The ``dab-mm`` command. Heavy imports wait until a command runs, so that ``--help`` is quick."""

import argparse
import sys
from collections.abc import Sequence

import dab_mm
from dab_mm.cli import convert, demo, running
from dab_mm.compat import require_stack
from dab_mm.errors import InputError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "dab-mm", description="DAB-DETR and TransCenter for MMDetection."
    )
    parser.add_argument("--version", action="version", version=f"dab-mm {dab_mm.__version__}")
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
        ("convert", convert.add_arguments, "write a foreign checkpoint as one of ours"),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(arguments)
    try:
        require_stack()
        options.run(options)
    except (InputError, FloatingPointError, OSError) as error:
        sys.exit(f"dab-mm: {error}")
