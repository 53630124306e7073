"""Sine embeddings of position, for a feature map's cells and for anchors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dab_mm.registry import MODELS


def sine_embedding(angles: Tensor, channels: int, temperature: float) -> Tensor:
    """From `angles` [...] to [..., channels]: sine and cosine in turn, at falling frequencies."""
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device=angles.device) / channels
    phases = angles[..., None] / temperature**exponents
    return torch.stack([phases.sin(), phases.cos()], -1).flatten(-2)


def anchor_sine_embedding(anchors: Tensor, channels: int) -> Tensor:
    """From points [..., 2] or boxes [..., 4] to `channels` for each of y, x, and then w and h."""
    x, y, *size = anchors.unbind(-1)
    angles = torch.stack([y, x, *size], -1) * (2 * math.pi)
    return sine_embedding(angles, channels, temperature=10000).flatten(-2)


@MODELS.register_module()
class SinePositionalEncoding(nn.Module):
    """MMDetection's positional encoding. `temperature` may also be a pair: (for y, for x)."""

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
        """From a `mask` [B, h, w], True at padding, to the encoding [B, 2 * num_feats, h, w]."""
        embeddings = []
        for axis, temperature in zip((1, 2), self.temperatures, strict=True):
            position = (~mask).cumsum(axis, dtype=torch.float32)
            if self.normalize:
                total = position.narrow(axis, -1, 1)
                position = (position + self.offset) / (total + self.eps) * self.scale
            embeddings.append(sine_embedding(position, self.num_feats, temperature))
        return torch.cat(embeddings, -1).permute(0, 3, 1, 2)


def per_axis(temperature: float | Sequence[float]) -> tuple[float, ...]:
    """The temperatures for y and for x."""
    return tuple(temperature) if isinstance(temperature, Sequence) else (temperature, temperature)
