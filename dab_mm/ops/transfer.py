"""Moving numbers between the host and a device, with as few waits for its queued work as can be."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torch.overrides import TorchFunctionMode


def uploads_asynchronously(device: torch.device) -> bool:
    """On Apple's GPUs, such a copy may read memory that has been freed."""
    return device.type not in ("cpu", "mps")


def upload(numbers: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same as `like.new_tensor(numbers)`, which would wait for all of a GPU's queued work."""
    on_host = torch.as_tensor(numbers, dtype=dtype or like.dtype, device="cpu")
    return on_host.to(like.device, non_blocking=uploads_asynchronously(like.device))


def download(*tensors: Tensor) -> list[Tensor]:
    """The tensors on the host, after one wait. They travel as float32: no large integers."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([tensor.flatten().float() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(x.shape).to(x.dtype) for part, x in zip(parts, tensors, strict=True)]


def download_instances(instances: InstanceData) -> InstanceData:
    """The same as `instances.cpu()`, after one wait."""
    on_device = {name: x for name, x in instances.items() if isinstance(x, Tensor) and not x.is_cpu}
    if not on_device:
        return instances
    on_host = zip(on_device, download(*on_device.values()), strict=True)
    return InstanceData(metainfo=instances.metainfo, **dict([*instances.items(), *on_host]))


def without_blocking_uploads(device: torch.device) -> AbstractContextManager:
    """For stock code: in this context, `new_tensor` and an index that is a list use `upload`."""
    return _Uploading() if uploads_asynchronously(device) else nullcontext()


class _Uploading(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        match function.__name__, args:
            case "new_tensor", (tensor, list() as numbers):
                if kwargs in ({}, {"device": tensor.device}):
                    return upload(numbers, tensor)
            case "__getitem__", (tensor, tuple() as indices):
                return tensor[tuple(_as_index(index, tensor) for index in indices)]
        return function(*args, **kwargs)


def _as_index(index: Any, like: Tensor) -> Any:
    is_list_of_positions = isinstance(index, list) and all(type(x) is int for x in index)
    return upload(index, like, torch.long) if is_list_of_positions else index
