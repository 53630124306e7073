"""Feature maps as sequences of tokens, with their position codes and their padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from torch import Tensor, nn


def content_box(sample: DetDataSample) -> tuple[int, int, int, int]:
    """The corners of the part of an input that is picture: by default, `img_shape` at top left."""
    height, width = sample.img_shape[:2]
    return sample.get("content_box", (0, 0, width, height))


def padding_mask(images: Tensor, samples: Sequence[DetDataSample] | None) -> Tensor | None:
    """[B, H, W], True outside each sample's `content_box`, or None when no image is padded."""
    boxes = [content_box(sample) for sample in samples or ()]
    if all(box == (0, 0, images.shape[-1], images.shape[-2]) for box in boxes):
        return None
    padding = torch.ones_like(images[:, 0], dtype=torch.bool)
    for mask, (left, top, right, bottom) in zip(padding, boxes, strict=True):
        mask[top:bottom, left:right] = False
    return padding


class ImageTokens(NamedTuple):
    content: Tensor  # [B, S, D]
    position: Tensor  # [B, S, D], or [1, S, D] when no image is padded
    padding: Tensor | None  # [B, S], True at padding; None when no image is padded

    @staticmethod
    def of(features: Tensor, padding: Tensor | None, position_code: nn.Module) -> "ImageTokens":
        """From a map [B, D, h, w] and its image's `padding` [B, H, W]."""
        size = features.shape[-2:]
        if padding is None:
            mask = features.new_zeros((1, *size), dtype=torch.bool)
        else:
            mask = F.interpolate(padding[:, None].float(), size)[:, 0].bool()
        return ImageTokens(
            content=features.flatten(2).transpose(1, 2),
            position=position_code(mask).to(features.dtype).flatten(2).transpose(1, 2),
            padding=None if padding is None else mask.flatten(1),
        )


class PyramidTokens(NamedTuple):
    """The `ImageTokens` of several levels joined, the finest first."""

    content: Tensor
    position: Tensor
    padding: Tensor | None
    sizes: list[tuple[int, int]]  # each level's height and width
    valid_ratios: Tensor  # [B, levels, 2]: the share of a level's width and height that is picture

    @staticmethod
    def of(
        maps: Sequence[Tensor], padding: Tensor | None, position_code: nn.Module, level_code: Tensor
    ) -> "PyramidTokens":
        levels = [ImageTokens.of(features, padding, position_code) for features in maps]
        sizes = [(features.shape[2], features.shape[3]) for features in maps]
        contents, positions, masks = zip(*levels, strict=True)
        if padding is None:
            ratios = level_code.new_ones(maps[0].shape[0], len(maps), 2)
        else:
            ratios = torch.stack(list(map(_valid_ratio, masks, sizes)), 1).to(level_code.dtype)
        return PyramidTokens(
            content=torch.cat(contents, 1),
            position=torch.cat(list(map(torch.add, positions, level_code)), 1),
            padding=None if padding is None else torch.cat(masks, 1),
            sizes=sizes,
            valid_ratios=ratios,
        )

    def centres(self) -> Tensor:
        """Each token's own centre as a normalised (x, y) on every level, [B, S, levels, 2]."""
        return self.on_levels(self.picture_centres())

    def on_levels(self, anchors: Tensor) -> Tensor:
        """Points or boxes [B, Q, 2 or 4], from shares of the picture to shares of each level."""
        return anchors[:, :, None] * self.valid_ratios.repeat(1, 1, anchors.shape[-1] // 2)[:, None]

    def picture_centres(self) -> Tensor:
        """Each token's centre as a share of the picture's width and height, [B, S, 2]."""
        centres = []
        for (height, width), ratio in zip(self.sizes, self.valid_ratios.unbind(1), strict=True):
            y, x = ((torch.arange(n, device=ratio.device) + 0.5) / n for n in (height, width))
            grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
            centres.append(grid.flatten(0, 1) / ratio[:, None])
        return torch.cat(centres, 1)


def _valid_ratio(mask: Tensor, size: tuple[int, int]) -> Tensor:
    valid = ~mask.unflatten(1, size)
    # On a coarse level, a thin picture can fall between the cells.
    width, height = (valid.sum(axis).amax(1).clamp(min=1) for axis in (2, 1))
    return torch.stack([width / size[1], height / size[0]], -1)


def as_maps(tokens: Tensor, sizes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """From [B, S, D] back to a map [B, D, H, W] for each level, channels last."""
    levels = tokens.split([height * width for height, width in sizes], 1)
    return [
        level.unflatten(1, size).permute(0, 3, 1, 2)
        for level, size in zip(levels, sizes, strict=True)
    ]
