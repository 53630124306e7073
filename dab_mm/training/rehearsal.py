"""What the trial and the timing share. Both run a model before its runner exists."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from mmdet.registry import MODELS
from mmengine import Config, DefaultScope
from mmengine.device import get_device
from mmengine.dist import broadcast_object_list, init_dist, is_distributed
from mmengine.logging import MMLogger
from mmengine.model import BaseModel, revert_sync_batchnorm

from dab_mm.compat import cpu_launch
from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.config_files import building_from

T = TypeVar("T")


@contextmanager
def rehearsing(cfg: Config) -> Iterator[BaseModel]:
    """The model of a final config. Nothing is logged, because the run will say it all again."""
    if cfg.launcher != "none":  # this also gives the process its own GPU
        settings = cfg.get("env_cfg", {}).get("dist_cfg", {})
        cpu_launch.join_if_on_cpu(cfg.launcher, **settings)
        if not is_distributed():
            init_dist(cfg.launcher, **settings)
    keep_teams_whole()
    logger = MMLogger.get_current_instance()
    logger.disabled = True
    try:
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope")), building_from(cfg):
            yield revert_sync_batchnorm(MODELS.build(cfg.model)).to(get_device())
    finally:
        logger.disabled = False


def agreed(measurement: T) -> T:
    """The first process's, so that all of them make the same plan."""
    shared = [measurement]
    broadcast_object_list(shared)
    return shared[0]
