"""Changing a library when it is imported. To import it at once would slow ``dab-mm --help``."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(module_name: str, patch: Callable[[], None]) -> None:
    """Call `patch` now if the module has been imported, and else as soon as it is."""
    if module_name in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _PatchOnImport(module_name, patch))


class _PatchOnImport(MetaPathFinder):
    def __init__(self, module_name: str, patch: Callable[[], None]) -> None:
        self.module_name, self.patch = module_name, patch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.module_name:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _PatchOnImport))
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self.patch()

        spec.loader.exec_module = execute_and_patch
        return spec
