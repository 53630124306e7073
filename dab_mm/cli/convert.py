"""``dab-mm convert``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dab_mm.cli.shared import CHECKPOINT_HELP, CONFIG_HELP, add_import


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help=CHECKPOINT_HELP)
    parser.add_argument("out", type=Path, help="the .pth file to write")
    parser.add_argument("--config", help=CONFIG_HELP)
    add_import(parser)
    parser.set_defaults(run=run)


def run(options: Namespace) -> None:
    from dab_mm.commands.convert import convert

    convert(options.source, options.out, options.config)
    print(f"Wrote {options.out}")
