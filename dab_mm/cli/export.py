"""``dab-mm export``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dab_mm.cli.shared import CHECKPOINT_HELP, CONFIG_HELP, add_import
from dab_mm.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument("out", type=Path, help="the .onnx file to write")
    parser.add_argument("--config", help=CONFIG_HELP)
    add_import(parser)
    parser.set_defaults(run=run)


def run(options: Namespace) -> None:
    if options.out.suffix != ".onnx":
        raise InputError(f"{options.out}: the name of the export must end in .onnx")
    from dab_mm.commands.export import export

    difference = export(options.checkpoint, options.out, options.config)
    print(f"Wrote {options.out}. In ONNX Runtime it is within {difference:.0e} of PyTorch.")
