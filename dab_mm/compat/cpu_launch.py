"""mmengine's launchers and its model wrapper assume a GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from mmengine.device import get_device
from mmengine.dist import init_dist
from mmengine.model import MMDistributedDataParallel


@contextmanager
def launching_on_any_device() -> Iterator[None]:
    """A runner that is built within it can join other processes on CPUs too, over gloo.

    Its config stays as it is, so that the saved copy still suits a GPU.
    """
    with ExitStack() as patches:
        if get_device() == "cpu":
            runner = "mmengine.runner.runner"
            patches.enter_context(patch(f"{runner}.init_dist", _join_over_gloo))
            patches.enter_context(patch(f"{runner}.MMDistributedDataParallel", _wrap_on_cpu))
        yield


def _join_over_gloo(launcher: str, **settings: Any) -> None:
    with patch("torch.cuda.set_device"):
        init_dist(launcher, **{**settings, "backend": "gloo"})


def _wrap_on_cpu(device_ids: list[int], **settings: Any) -> MMDistributedDataParallel:
    return MMDistributedDataParallel(**settings)
