"""TransCenter v2 and Lite from stock mmcv, MMDetection and torchvision parts: the baseline.

It takes dab-mm's weights, and encodes each frame once.
"""

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks.transformer import FFN, MultiheadAttention
from mmcv.ops import MultiScaleDeformableAttention
from mmdet.models import ChannelMapper, PyramidVisionTransformerV2
from stock_transcenter import WIDTH, apply_block, branch, fusion, named
from torch import Tensor, nn


def decoder_layer(is_lite: bool) -> nn.ModuleDict:
    levels = 1 if is_lite else 4
    layer = named(
        cross_attn=MultiScaleDeformableAttention(WIDTH, 8, levels, 9, batch_first=True),
        ffn=FFN(WIDTH, 512 if is_lite else 1024),
        norms=nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2)),
    )
    if not is_lite:
        layer.self_attn = MultiheadAttention(WIDTH, 8, batch_first=True)
        layer.self_attn_norm = nn.LayerNorm(WIDTH)
    return layer


class StockTransCenterV2(nn.Module):
    def __init__(self, is_lite: bool) -> None:
        super().__init__()
        self.is_lite = is_lite
        width, blocks = (32, [2, 2, 2, 2]) if is_lite else (64, [3, 4, 6, 3])
        self.backbone = PyramidVisionTransformerV2(embed_dims=width, num_layers=blocks)
        for name, module in self.backbone.named_modules():
            if name.endswith(".norm"):
                module.eps = 1e-5
        widths, norm = [width * heads for heads in (1, 2, 5, 8)], dict(type="GN", num_groups=32)
        self.neck = ChannelMapper(widths, WIDTH, 1, None, norm, None, True)
        self.fusion = fusion()
        self.activation = nn.SiLU(inplace=True) if is_lite else nn.ReLU(inplace=True)
        self.tracking_queries = named(ffn=FFN(WIDTH, 512), norm=nn.LayerNorm(WIDTH))
        layers = [decoder_layer(is_lite) for _ in range(4 if is_lite else 6)]
        self.decoder = named(layers=nn.ModuleList(layers))
        self.displacement_head = named(
            hidden=nn.Linear(WIDTH if is_lite else 130, 256), output=nn.Linear(256, 2)
        )
        box = dict(shared=branch(64, 6))
        if not is_lite:
            box = {name: branch(64, 2) for name in ("subcell_offset", "box_offset", "size")}
            self.displacement_head.previous_proj = nn.Linear(WIDTH, 64)
            self.displacement_head.query_proj = nn.Linear(WIDTH, 64)
        self.bbox_head = named(heatmap=branch(64, 1), box=named(**box))

    def forward(self, image: Tensor, centres: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The heatmap, the map of both offsets added, and the displacements of `centres` [N, 2]."""
        levels = self.neck(self.backbone(image))
        x = levels[-1]
        for level, block in zip(levels[-2::-1], reversed(self.fusion.blocks), strict=True):
            x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = apply_block(block, x + level)
        x = apply_block(self.fusion.output_block, x)
        heads = self.bbox_head.heatmap, *self.bbox_head.box.values()
        logits, *boxes = (head.output(self.activation(head.hidden(x))) for head in heads)
        subcell_offset, box_offset, _ = torch.cat(boxes, 1).split(2, 1)
        displacement = self.displace(centres[None], levels)[0] if len(centres) else centres
        self.previous = levels[0]
        return logits.sigmoid(), subcell_offset.relu() + box_offset, displacement

    def displace(self, centres: Tensor, levels: list[Tensor]) -> Tensor:
        levels = levels[:1] if self.is_lite else levels
        sizes = torch.tensor([level.shape[2:] for level in levels], device=centres.device)
        counts, sides = sizes.prod(1), sizes[0].flip(0)
        points = centres.minimum(sides - 1) / sides
        where = dict(
            value=torch.cat([level.flatten(2).mT for level in levels], 1),
            reference_points=points[:, :, None].expand(-1, -1, len(levels), -1),
            spatial_shapes=sizes,
            level_start_index=counts.cumsum(0) - counts,
        )
        previous = F.grid_sample(self.previous, 2 * points[None] - 1, align_corners=False)
        previous = previous[:, :, 0].mT
        x = queries = self.tracking_queries.norm(self.tracking_queries.ffn(previous))
        for layer in self.decoder.layers:
            if not self.is_lite:
                x = layer.self_attn_norm(layer.self_attn(x, query_pos=queries))
            x = layer.norms[0](layer.cross_attn(x, query_pos=queries, **where))
            x = layer.norms[1](layer.ffn(x))
        head = self.displacement_head
        if not self.is_lite:
            narrowed = head.previous_proj(previous).relu(), head.query_proj(x).relu()
            x = torch.cat([*narrowed, centres / sides], -1)
        return head.output(self.activation(head.hidden(x)))
