"""Matrix products and convolutions on oneDNN, the fastest CPU library inside PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dab_mm.compat.torch_modes import cpu_autocast_dtype, is_recording_graph

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
_SMALLEST_PRODUCT = 2**22


def _fast_dtypes() -> tuple[torch.dtype, ...]:
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (on_x86 and torch.backends.mkldnn.is_available()):
        return ()
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return torch.float32, torch.bfloat16
    return (torch.float32,)


_FAST_DTYPES = _fast_dtypes()


def fast_dtype(x: Tensor) -> torch.dtype | None:
    """The type in which oneDNN would work on `x`, or None where plain PyTorch has to."""
    if x.device.type != "cpu" or is_recording_graph() or not torch.backends.mkldnn.enabled:
        return None
    dtype = cpu_autocast_dtype() or x.dtype
    return dtype if dtype in _FAST_DTYPES and x.dtype in _FAST_DTYPES else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, as a 1x1 convolution where PyTorch would call MKL, which is slow on AMD."""
    if fast_dtype(x) != torch.float32 or x.numel() * len(weight) < _SMALLEST_PRODUCT:
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    y = torch.mkldnn_convolution(pixels, weight[:, :, None, None], bias, (0, 0), (1, 1), (1, 1), 1)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Geometry(NamedTuple):
    """A convolution's settings, in the order that oneDNN's operators take them."""

    padding: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class PackedConv:
    """A convolution without gradients, its weights laid out for oneDNN to suit input like `x`."""

    def __init__(self, weight: Tensor, bias: Tensor, geometry: Geometry, x: Tensor) -> None:
        self.weight = weight.to(x.dtype).contiguous(memory_format=torch.channels_last)
        self.bias = bias.to(x.dtype)
        self.geometry = geometry

    def __call__(self, x: Tensor, relu: bool, shortcut: Tensor | None) -> Tensor:
        """Convolve, add `shortcut` and apply ReLU in one pass. The result overwrites `shortcut`."""
        convolution = (x, self.weight, self.bias, *self.geometry)
        activation = "relu" if relu else "none"
        if shortcut is None:
            return torch.ops.mkldnn._convolution_pointwise(*convolution, activation, [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            shortcut, *convolution, "add", 1.0, activation, [], ""
        )
