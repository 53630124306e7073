"""DINOv2's vision transformer (Oquab et al., arXiv 2304.07193), as a backbone."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from torch import Tensor, nn

from dab_mm.layers.attention import DotProductAttention
from dab_mm.layers.feedforward import Linear
from dab_mm.registry import MODELS, PartConfig

PATCH_SIZE = 14
STRIDE = 16
NORM_EPS = 1e-6


@MODELS.register_module()
class DINOv2(BaseModule):
    """The defaults are those of ``hf://facebook/dinov2-small``.

    It shrinks an image by 14/16, so that its patches line up with a ResNet's cells of stride 16.

    Args:
        out_indices: The layers whose outputs are joined, along the channels.
        grid_size: The patches along a side of the images that it was trained on.
    """

    def __init__(
        self,
        embed_dims: int = 384,
        num_heads: int = 6,
        num_layers: int = 12,
        out_indices: Sequence[int] = (2, 5, 8, 11),
        grid_size: int = 37,
        init_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.out_indices, self.grid_size = out_indices, grid_size
        self.patch_embed = nn.Conv2d(3, embed_dims, PATCH_SIZE, stride=PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, embed_dims))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + grid_size**2, embed_dims))
        self.layers = nn.ModuleList(ViTLayer(embed_dims, num_heads) for _ in range(num_layers))
        self.norm = nn.LayerNorm(embed_dims, NORM_EPS)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        """From `images` [B, 3, H, W] to one map [B, len(out_indices) * D, H / 16, W / 16]."""
        height, width = ((side + STRIDE - 1) // STRIDE for side in images.shape[2:])
        padding = 0, width * STRIDE - images.shape[3], 0, height * STRIDE - images.shape[2]
        size = height * PATCH_SIZE, width * PATCH_SIZE
        shrunk = F.interpolate(F.pad(images, padding), size, mode="bilinear")

        patches = self.patch_embed(shrunk) + self._positions(height, width)
        cls_token = (self.cls_token + self.pos_embed[:, :1]).expand(images.shape[0], -1, -1)
        tokens = torch.cat([cls_token, patches.flatten(2).transpose(1, 2)], 1)
        outputs = []
        for index, layer in enumerate(self.layers):
            tokens = layer(tokens)
            if index in self.out_indices:
                outputs.append(self.norm(tokens[:, 1:]))
        return (torch.cat(outputs, 2).unflatten(1, (height, width)).permute(0, 3, 1, 2),)

    def _positions(self, height: int, width: int) -> Tensor:
        grid = self.pos_embed[:, 1:].unflatten(1, (self.grid_size, self.grid_size))
        return F.interpolate(grid.permute(0, 3, 1, 2), (height, width), mode="bicubic")


class ViTLayer(nn.Module):
    """Self-attention and an MLP, each after a norm, and each with a learned scale."""

    def __init__(self, embed_dims: int, num_heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(embed_dims, NORM_EPS) for _ in range(2))
        self.query, self.key, self.value = (Linear(embed_dims, embed_dims) for _ in range(3))
        self.attend = DotProductAttention(num_heads, dropout=0.0)
        self.out_proj = Linear(embed_dims, embed_dims)
        self.fc1, self.fc2 = Linear(embed_dims, 4 * embed_dims), Linear(4 * embed_dims, embed_dims)
        self.scale1, self.scale2 = (nn.Parameter(torch.ones(embed_dims)) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        attended = self.attend(self.query(normed), self.key(normed), self.value(normed), None)
        tokens = tokens.addcmul(self.scale1, self.out_proj(attended))
        hidden = F.gelu(self.fc1(self.norm2(tokens)))
        return tokens.addcmul(self.scale2, self.fc2(hidden))
