"""MMDetection's Swin Transformer (Liu et al., arXiv 2103.14030), for images of any size at once.

Stock code branches on an image's size, so that an exported graph holds for that size alone. Here
padding, shifting and cutting into windows are one look-up of tokens, by computed indices.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models.backbones import swin
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dab_mm.registry import MODELS

MASKED_SCORE = -100.0


class Windows(NamedTuple):
    """How a map's S tokens are cut into M windows of N cells."""

    tokens: Tensor  # [M, N]: each cell's token, or S in the padding
    cells: Tensor  # [S]: each token's cell, counted through all windows
    mask: Tensor | None  # [M, 1, N, N], added to the scores of cells that only the shift has joined


@MODELS.register_module()
class SwinTransformer(swin.SwinTransformer):
    """Takes all of `mmdet.SwinTransformer`'s settings."""

    def forward(self, x: Tensor) -> list[Tensor]:
        if any(stage.downsample.sampler.stride != (2, 2) for stage in self.stages[:-1]):
            return super().forward(x)
        projection = self.patch_embed.projection
        spare = projection.kernel_size[0] - 1  # enough to complete the last patch
        patches = projection(F.pad(x, (0, spare, 0, spare)))
        height, width = patches.shape[2:]
        tokens = patches.flatten(2).transpose(1, 2)
        if self.patch_embed.norm is not None:
            tokens = self.patch_embed.norm(tokens)
        if self.use_abs_pos_embed:
            tokens = tokens + self.absolute_pos_embed
        tokens = self.drop_after_pos(tokens)

        maps = []
        for index, stage in enumerate(self.stages):
            tokens = _run_blocks(stage.blocks, tokens, height, width)
            if index in self.out_indices:
                normed = getattr(self, f"norm{index}")(tokens)
                maps.append(normed.transpose(1, 2).unflatten(2, (height, width)).contiguous())
            if stage.downsample is not None:
                tokens = _merge_patches(stage.downsample, tokens, height, width)
                height, width = _num_tiles(height, 2), _num_tiles(width, 2)
        return maps


def _num_tiles(size: int, side: int) -> int:
    return (size - 1) // side + 1


def _run_blocks(blocks: Any, tokens: Tensor, height: int, width: int) -> Tensor:
    """Through one stage's blocks, from `tokens` [B, S, D] to the same."""
    side = blocks[0].attn.window_size
    shifts = {block.attn.shift_size for block in blocks}
    windows = {shift: _windows(height, width, side, shift, tokens) for shift in shifts}
    for block in blocks:
        inputs = block, tokens, windows[block.attn.shift_size]
        if block.with_cp and tokens.requires_grad:
            tokens = checkpoint(_run_block, *inputs, use_reentrant=False)
        else:
            tokens = _run_block(*inputs)
    return tokens


def _run_block(block: Any, tokens: Tensor, windows: Windows) -> Tensor:
    cells = _look_up(block.norm1(tokens), windows.tokens)
    attended = _attend(block.attn.w_msa, cells, windows.mask)
    tokens = tokens + block.attn.drop(attended.flatten(1, 2).index_select(1, windows.cells))
    return block.ffn(block.norm2(tokens), identity=tokens)


def _attend(attention: Any, cells: Tensor, mask: Tensor | None) -> Tensor:
    """Self-attention within each window, from `cells` [B, M, N, D] to the same."""
    projected = attention.qkv(cells).unflatten(3, (3, attention.num_heads, -1))
    query, key, value = projected.permute(3, 0, 1, 4, 2, 5).unbind()
    position_bias = attention.relative_position_bias_table[attention.relative_position_index]
    scores = (query * attention.scale) @ key.transpose(3, 4) + position_bias.permute(2, 0, 1)
    if mask is not None:
        scores = scores + mask
    attended = attention.attn_drop(scores.softmax(-1)) @ value
    return attention.proj_drop(attention.proj(attended.transpose(2, 3).flatten(3)))


def _merge_patches(merging: Any, tokens: Tensor, height: int, width: int) -> Tensor:
    """Join each two by two of `tokens` [B, S, D] into one."""
    y, x = _tiles(height, width, 2, tokens)
    joined = _look_up(tokens, _token_indices(y, x, height, width)).transpose(2, 3).flatten(2)
    return merging.reduction(joined if merging.norm is None else merging.norm(joined))


def _windows(height: int, width: int, side: int, shift: int, like: Tensor) -> Windows:
    """The padded map is rolled up and left by `shift`, and then cut."""
    padded_height, padded_width = side * _num_tiles(height, side), side * _num_tiles(width, side)
    y, x = _tiles(height, width, side, like)
    wraps_y, wraps_x = y + shift >= padded_height, x + shift >= padded_width
    y, x = y + shift - wraps_y.long() * padded_height, x + shift - wraps_x.long() * padded_width
    tokens = _token_indices(y, x, height, width)

    places = torch.arange(tokens.numel(), device=like.device)
    cells = places.new_zeros(height * width + 1).scatter(0, tokens.flatten(), places)[:-1]
    if not shift:
        return Windows(tokens, cells, None)
    regions = 2 * wraps_y.long() + wraps_x.long()
    is_apart = regions[:, None, :, None] != regions[:, None, None, :]
    return Windows(tokens, cells, is_apart.to(like.dtype) * MASKED_SCORE)


def _tiles(height: int, width: int, side: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and the columns [M, side * side] of the cells of the squares that cover a map."""
    num_rows, num_columns = _num_tiles(height, side), _num_tiles(width, side)
    tiles = torch.arange(num_rows * num_columns, device=like.device)[:, None]
    rows = tiles // num_columns
    columns = tiles - rows * num_columns
    cells = torch.arange(side * side, device=like.device)
    return rows * side + cells // side, columns * side + cells % side


def _token_indices(y: Tensor, x: Tensor, height: int, width: int) -> Tensor:
    """From rows and columns to indices of tokens. All cells beyond the map get S."""
    return (y * width + x + (x >= width).long() * (height * width)).clamp(max=height * width)


def _look_up(tokens: Tensor, indices: Tensor) -> Tensor:
    """From `tokens` [B, S, D] and `indices` [M, N] to [B, M, N, D], with zeros for the index S."""
    return F.pad(tokens, (0, 0, 0, 1))[:, indices]
