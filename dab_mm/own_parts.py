"""Importing the modules that register a user's own parts. A checkpoint never chooses them."""

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from dab_mm.errors import InputError

IMPORT_HINT = "For a part of your own, add --import MODULE, or in Python import that module first"


def import_parts(modules: Iterable[str]) -> None:
    """Each is a module's name, which may be in the current folder, or the path of a .py file."""
    for module in modules:
        try:
            with redirect_stdout(sys.stderr):
                import_module(_name_of_file(module) if module.endswith(".py") else _find(module))
        except Exception as error:  # it is a program, and can raise anything
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"--import {module}: {cause}") from error


def _find(name: str) -> str:
    if "/" in name or name.startswith("."):
        raise InputError("give a module's name, such as my_parts, or the path of a .py file")
    if not find_spec(name.partition(".")[0]):
        _search_last(Path.cwd())
    return name


def _name_of_file(file: str) -> str:
    """The name that `custom_imports` would use. Under two names, it would register parts twice."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError("no such file")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    _search_last(root)
    found = None if "." in path.stem else find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == path):
        raise InputError(f"Python would take the name {name} for another module. Rename the file")
    return name


def _search_last(folder: Path) -> None:
    """Last, so that no file in `folder` takes the place of an installed module."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    invalidate_caches()
