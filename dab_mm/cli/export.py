"""``dab-mm export``."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from dab_mm.cli.shared import CHECKPOINT_HELP, CONFIG_HELP, add_import
from dab_mm.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help=CHECKPOINT_HELP)
    add("out", type=Path, help="the .onnx file to write")
    add("--config", help=CONFIG_HELP)
    add("--int8", action="store_true", help="quantise the backbone, and score the result")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="for --int8: labelled data as train takes it, to calibrate on and to score",
    )
    add_import(parser)
    parser.set_defaults(run=run)


def run(options: Namespace) -> None:
    if options.out.suffix != ".onnx":
        raise InputError(f"{options.out}: the name of the export must end in .onnx")
    if options.int8 and not options.data:
        raise InputError("--int8 needs --data DIR, with labelled images to calibrate on and score")
    if options.data and not options.int8:
        raise InputError("--data is only for --int8. Give both, or neither")
    if options.int8:
        _run_int8(options)
        return
    from dab_mm.commands.export import export

    difference = export(options.checkpoint, options.out, options.config)
    print(f"Wrote {options.out}. In ONNX Runtime it is within {difference:.0e} of PyTorch.")


def _run_int8(options: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # libraries print their progress
        from dab_mm.commands.int8 import export_int8

        comparison = export_int8(options.checkpoint, options.out, options.data, options.config)
    print(f"Wrote {options.out}.\n{comparison}")
