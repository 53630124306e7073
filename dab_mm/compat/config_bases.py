"""mmengine finds a ``mmdet::`` base with pkg_resources, which setuptools no longer ships."""

from importlib.resources import files
from importlib.util import find_spec

from mmengine import utils
from mmengine.config import config


def find_bases_with_importlib() -> None:
    for module in (utils.package_utils, utils, config):
        module.is_installed = lambda package: find_spec(package) is not None
        module.get_installed_path = lambda package: str(files(package))
