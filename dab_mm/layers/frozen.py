"""Several pretrained backbones side by side, none of which is trained."""

from collections.abc import Sequence
from hashlib import sha256

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule, ModuleList
from torch import Tensor

from dab_mm.ops.backends import HAS_BFLOAT16
from dab_mm.registry import MODELS, PartConfig, build_part

REMEMBERED_IMAGES = 128  # their features take about 1 GB at 480x480

Maps = tuple[Tensor, ...]


@MODELS.register_module()
class FrozenBackbones(BaseModule):
    """Each backbone's maps are normalised, and joined to the others' along the channels.

    The backbones' last maps must have one stride, and so must the maps before those.

    In training on a CPU, the backbones cost more than the rest of a step. So they then run in
    bfloat16 where that is fast, and a batch that comes again soon is not computed again.
    `ResumableLoop`'s `echoes` makes use of that.
    """

    def __init__(self, backbones: Sequence[PartConfig]) -> None:
        super().__init__()
        self.backbones = ModuleList(map(build_part, backbones)).requires_grad_(False).eval()
        self._remembered: dict[tuple, Maps] = {}

    def train(self, mode: bool = True) -> "FrozenBackbones":
        self.training = mode  # the backbones stay in evaluation mode
        return self

    def forward(self, images: Tensor) -> Maps:
        """From `images` [B, 3, H, W] to maps [B, C, h, w], the finest first."""
        if not (self.training and images.is_cpu):
            return self._joined_maps(images)
        key = images.shape, sha256(images.detach().contiguous().numpy().data).digest()
        if key not in self._remembered:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16):
                self._remembered[key] = tuple(x.bfloat16() for x in self._joined_maps(images))
        maps = self._remembered[key]
        if len(self._remembered) * len(images) > REMEMBERED_IMAGES:
            del self._remembered[next(iter(self._remembered))]
        return tuple(x.to(images.dtype) for x in maps)

    def _joined_maps(self, images: Tensor) -> Maps:
        pyramids = [backbone(images) for backbone in self.backbones]
        levels = []
        for level in range(-max(map(len, pyramids)), 0):
            maps = [pyramid[level] for pyramid in pyramids if len(pyramid) >= -level]
            cells = [x.permute(0, 2, 3, 1) for x in maps]
            normalised = [F.layer_norm(x, (int(x.shape[3]),)) for x in cells]
            levels.append(torch.cat(normalised, 3).permute(0, 3, 1, 2))
        return tuple(levels)
