"""mmengine finds a ``mmdet::`` base with pkg_resources, which setuptools no longer ships."""

import sys
from importlib.resources import files
from importlib.util import find_spec


def find_bases_with_importlib() -> None:
    """Call it once mmengine has been imported."""
    names = ("utils.package_utils", "utils", "config.config", "hub.hub")
    for module in filter(None, (sys.modules.get(f"mmengine.{name}") for name in names)):
        vars(module).update(
            is_installed=lambda package: find_spec(package) is not None,
            get_installed_path=lambda package: str(files(package)),
        )
