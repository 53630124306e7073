"""Numbers from the host, for a tensor's device."""

from typing import Any

import torch
from torch import Tensor


def upload(numbers: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same as `like.new_tensor(numbers)`, which would wait for all of a GPU's queued work."""
    on_host = torch.tensor(numbers, dtype=dtype or like.dtype)
    return on_host.to(like.device, non_blocking=like.is_cuda)
