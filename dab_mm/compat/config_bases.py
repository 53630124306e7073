"""mmengine finds a ``mmdet::`` base with pkg_resources, which setuptools no longer ships."""

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.resources import files
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def find_bases_with_importlib() -> None:
    """Now, or else when mmengine is imported, which takes too long for ``dab-mm --help``."""
    if "mmengine" in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _PatchOnImport())


def _patch() -> None:
    names = ("utils.package_utils", "utils", "config.config", "hub.hub")
    for module in filter(None, (sys.modules.get(f"mmengine.{name}") for name in names)):
        vars(module).update(
            is_installed=lambda package: find_spec(package) is not None,
            get_installed_path=lambda package: str(files(package)),
        )


class _PatchOnImport(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "mmengine":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _PatchOnImport))
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)))
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch()

        spec.loader.exec_module = execute_and_patch
        return spec
