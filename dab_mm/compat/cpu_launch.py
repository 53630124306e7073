"""mmengine's launchers and its model wrapper assume a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mmengine import Config
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import MODEL_WRAPPERS


@MODEL_WRAPPERS.register_module()
class CpuDistributedDataParallel(MMDistributedDataParallel):
    def __init__(self, device_ids: object = None, **settings: Any) -> None:
        super().__init__(**settings)


@contextmanager
def launching_on_any_device(cfg: Config) -> Iterator[None]:
    """Within it, a runner built from `cfg` can join other processes on CPUs too, over gloo."""
    if cfg.get("launcher", "none") == "none" or get_device() != "cpu":
        yield
        return
    cfg.merge_from_dict({"env_cfg.dist_cfg.backend": "gloo"})
    wrapper = dict(
        type="CpuDistributedDataParallel",
        broadcast_buffers=False,
        find_unused_parameters=cfg.get("find_unused_parameters", False),
    )
    cfg.model_wrapper_cfg = wrapper
    with patch("torch.cuda.set_device"):
        yield
    del cfg.model_wrapper_cfg  # or the checkpoint's config would not suit a GPU
