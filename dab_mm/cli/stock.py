"""``dab-mm stock``."""

from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from dab_mm.cli.shared import add_import
from dab_mm.own_parts import import_parts


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tool", nargs="?", help="such as browse_dataset; without one, the tools are listed")
    add("arguments", nargs=REMAINDER, help="the tool's own; a config may be the name of ours")
    _add_our_flags(parser)
    parser.set_defaults(run=run)


def _add_our_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="sets the paths and classes")
    add_import(parser)


def run(options: Namespace) -> None:
    from dab_mm.commands.stock import list_tools, run_tool

    if not options.tool:
        print(list_tools())
        return
    # Our flags may also stand among the tool's.
    parser = ArgumentParser("dab-mm stock", add_help=False, allow_abbrev=False)
    _add_our_flags(parser)
    options, arguments = parser.parse_known_args(options.arguments, options)
    import_parts(options.imports)
    run_tool(options.tool, arguments, options.data)
