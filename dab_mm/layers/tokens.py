"""Feature maps as sequences of tokens, with their positional encodings and their padding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from dab_mm.ops.transfer import upload


def content_box(sample: DetDataSample) -> tuple[int, int, int, int]:
    """The corners of the image in its padded input. By default it is `img_shape` at top left."""
    height, width = sample.img_shape[:2]
    return sample.get("content_box", (0, 0, width, height))


def padding_mask(images: Tensor, samples: Sequence[DetDataSample] | None) -> Tensor | None:
    """A mask [B, H, W] for `images` [B, 3, H, W], True outside each sample's `content_box`.

    It is None when no image is padded. Samples that have been warped bring their own `padding`.
    """
    whole = (0, 0, images.shape[-1], images.shape[-2])
    if not samples or all(content_box(x) == whole and "padding" not in x for x in samples):
        return None
    padding = torch.ones_like(images[:, 0], dtype=torch.bool)
    for mask, sample in zip(padding, samples, strict=True):
        if "padding" in sample:
            mask.copy_(upload(sample.padding, mask))
        else:
            left, top, right, bottom = content_box(sample)
            mask[top:bottom, left:right] = False
    return padding


def _padded_cells(features: Tensor, padding: Tensor | None) -> Tensor:
    """The images' `padding` [B, H, W] on their `features`: [B, h, w], or [1, h, w] without any."""
    size = features.shape[-2:]
    if padding is None:
        return features.new_zeros((1, *size), dtype=torch.bool)
    return F.interpolate(padding[:, None].float(), size)[:, 0].bool()


class ImageTokens(NamedTuple):
    """The cells of one feature map, row by row."""

    content: Tensor  # [B, S, D]
    position: Tensor  # [B, S, D], or [1, S, D] when no image is padded
    padding: Tensor | None  # [B, S], True at padding; None when no image is padded

    @staticmethod
    def from_map(
        features: Tensor, padding: Tensor | None, positional_encoding: nn.Module
    ) -> "ImageTokens":
        """From `features` [B, D, h, w] and the `padding` [B, H, W] of their images."""
        mask = _padded_cells(features, padding)
        position = positional_encoding(mask).to(features.dtype)
        return ImageTokens(
            content=features.flatten(2).transpose(1, 2),
            position=position.flatten(2).transpose(1, 2),
            padding=None if padding is None else mask.flatten(1),
        )


class PyramidTokens(NamedTuple):
    """The `ImageTokens` of several levels joined, the finest first."""

    content: Tensor
    position: Tensor
    padding: Tensor | None
    sizes: list[tuple[int, int]]  # each level's height and width
    valid_ratios: Tensor  # [B, levels, 2]: the unpadded share of each level's width and height

    @staticmethod
    def from_maps(
        maps: Sequence[Tensor],
        padding: Tensor | None,
        positional_encoding: nn.Module,
        level_embed: Tensor,
    ) -> "PyramidTokens":
        """From `maps` [B, D, h, w]. `level_embed` [levels, D] is added to their positions."""
        levels = [ImageTokens.from_map(features, padding, positional_encoding) for features in maps]
        sizes = [(features.shape[2], features.shape[3]) for features in maps]
        contents, positions, masks = zip(*levels, strict=True)
        level_positions = list(map(torch.add, positions, level_embed))
        if padding is None:
            valid_ratios = level_embed.new_ones(maps[0].shape[0], len(maps), 2)
        else:
            level_ratios = list(map(_valid_ratio, masks, sizes))
            valid_ratios = torch.stack(level_ratios, 1).to(level_embed.dtype)
        return PyramidTokens(
            content=torch.cat(contents, 1),
            position=torch.cat(level_positions, 1),
            padding=None if padding is None else torch.cat(masks, 1),
            sizes=sizes,
            valid_ratios=valid_ratios,
        )

    def centres(self) -> Tensor:
        """Each token's own centre as a reference point (x, y) on every level, [B, S, levels, 2]."""
        return self.on_levels(self.centres_in_image())

    def on_levels(self, anchors: Tensor) -> Tensor:
        """From `anchors` [B, Q, 2 or 4] in shares of the image, to [B, Q, levels, 2 or 4] in
        shares of each padded level.
        """
        ratios = self.valid_ratios.repeat(1, 1, anchors.shape[-1] // 2)
        return anchors[:, :, None] * ratios[:, None]

    def centres_in_image(self) -> Tensor:
        """Each token's centre as a share of the unpadded image's width and height, [B, S, 2]."""
        centres = []
        for (height, width), ratio in zip(self.sizes, self.valid_ratios.unbind(1), strict=True):
            y = (torch.arange(height, device=ratio.device) + 0.5) / height
            x = (torch.arange(width, device=ratio.device) + 0.5) / width
            grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
            centres.append(grid.flatten(0, 1) / ratio[:, None])
        return torch.cat(centres, 1)


class MaskedTokens(NamedTuple):
    """The cells of several levels, the finest first, for attention that projects its samples."""

    content: Tensor  # [B, S, D], zero at padding
    valid: Tensor  # [B, S, 1]: 0 at padding, and else 1
    sizes: list[tuple[int, int]]  # each level's height and width

    @staticmethod
    def from_maps(maps: Sequence[Tensor], padding: Tensor | None) -> "MaskedTokens":
        """From `maps` [B, D, h, w] and the `padding` [B, H, W] of their images."""
        content = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)
        is_padded = torch.cat([_padded_cells(level, padding).flatten(1) for level in maps], 1)
        valid = (~is_padded).to(content.dtype).expand(content.shape[0], -1)[..., None]
        sizes = [(level.shape[2], level.shape[3]) for level in maps]
        return MaskedTokens(content if padding is None else content.mul_(valid), valid, sizes)


Memory = ImageTokens | PyramidTokens  # an encoder's output, which a decoder attends to


def _valid_ratio(mask: Tensor, size: tuple[int, int]) -> Tensor:
    valid = ~mask.unflatten(1, size)
    # On a coarse level, a thin image can fall between the cells.
    width = valid.sum(2).amax(1).clamp(min=1)
    height = valid.sum(1).amax(1).clamp(min=1)
    return torch.stack([width / size[1], height / size[0]], -1)


def as_maps(tokens: Tensor, sizes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """From `tokens` [B, S, D] back to a map [B, D, h, w] for each level, stored channels last."""
    levels = tokens.split([height * width for height, width in sizes], 1)
    return [
        level.unflatten(1, size).permute(0, 3, 1, 2)
        for level, size in zip(levels, sizes, strict=True)
    ]
