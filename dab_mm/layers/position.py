"""Sine position codes, for image cells and for anchors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dab_mm.registry import MODELS


def sine_code(angles: Tensor, channels: int, temperature: float) -> Tensor:
    """[...] to [..., channels]: sine and cosine in turn, at falling frequencies."""
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device=angles.device) / channels
    phases = angles[..., None] / temperature**exponents
    return torch.stack([phases.sin(), phases.cos()], -1).flatten(-2)


def anchor_code(anchors: Tensor, channels: int) -> Tensor:
    """The code of points (x, y) or boxes (x, y, w, h): `channels` for each value, y first."""
    x, y, *size = anchors.unbind(-1)
    angles = torch.stack([y, x, *size], -1) * (2 * math.pi)
    return sine_code(angles, channels, temperature=10000).flatten(-2)


@MODELS.register_module()
class SinePositionalEncoding(nn.Module):
    """MMDetection's image position code. `temperature` may also be a pair: (for y, for x)."""

    def __init__(
        self,
        num_feats: int,
        temperature: float | Sequence[float] = 10000,
        normalize: bool = False,
        scale: float = 2 * math.pi,
        eps: float = 1e-6,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_feats = num_feats
        self.temperatures = per_axis(temperature)
        self.normalize = normalize
        self.scale = scale
        self.eps = eps
        self.offset = offset

    def forward(self, mask: Tensor) -> Tensor:
        """From a mask [B, H, W], True at padding, to the code [B, 2 * num_feats, H, W]."""
        codes = []
        for axis, temperature in zip((1, 2), self.temperatures, strict=True):
            position = (~mask).cumsum(axis, dtype=torch.float32)
            if self.normalize:
                total = position.narrow(axis, -1, 1)
                position = (position + self.offset) / (total + self.eps) * self.scale
            codes.append(sine_code(position, self.num_feats, temperature))
        return torch.cat(codes, -1).permute(0, 3, 1, 2)


def per_axis(temperature: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(temperature) if isinstance(temperature, Sequence) else (temperature, temperature)
