"""TransCenter from stock mmcv, MMDetection and torchvision parts: the baseline.

It takes dab-mm's weights. To predict, it encodes each frame once and fuses only the last layer.
"""

from collections import Counter

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks.transformer import FFN
from mmcv.ops import MultiScaleDeformableAttention
from mmdet.models import ChannelMapper, ResNet
from mmdet.models.layers import DeformableDetrTransformerEncoder, SinePositionalEncoding
from mmdet.models.losses.gaussian_focal_loss import gaussian_focal_loss
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from dab_mm.tracking.displacement_targets import BackwardTargets
from dab_mm.tracking.head import LOSS_WEIGHTS
from dab_mm.tracking.targets import DetectionTargets

WIDTH, LAYERS, LEVELS = 256, 6, 4
ATTENTION = dict(embed_dims=WIDTH, batch_first=True)
FEEDFORWARD = dict(embed_dims=WIDTH, feedforward_channels=1024, ffn_drop=0.1)


def named(**parts: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(parts)


def decoder() -> nn.ModuleDict:
    layers = [
        named(
            cross_attn=MultiScaleDeformableAttention(**ATTENTION),
            ffn=FFN(**FEEDFORWARD),
            norms=nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2)),
        )
        for _ in range(LAYERS)
    ]
    return named(layers=nn.ModuleList(layers))


def block(out_channels: int) -> nn.ModuleDict:
    conv = DeformConv2d(WIDTH, out_channels, 3, padding=1)
    conv.conv_offset = nn.Conv2d(WIDTH, 27, 3, padding=1)
    return named(conv=conv, norm=nn.BatchNorm2d(out_channels))


def fusion() -> nn.ModuleDict:
    return named(blocks=nn.ModuleList(block(WIDTH) for _ in range(3)), output_block=block(64))


def branch(inputs: int, outputs: int) -> nn.ModuleDict:
    return named(hidden=nn.Conv2d(inputs, 256, 3, padding=1), output=nn.Conv2d(256, outputs, 1))


class StockTransCenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = ResNet(50, out_indices=(1, 2, 3), frozen_stages=4)
        norm = dict(type="GN", num_groups=32)
        self.neck = ChannelMapper([512, 1024, 2048], WIDTH, 1, None, norm, None, True, LEVELS)
        self.position = SinePositionalEncoding(WIDTH // 2, normalize=True, offset=-0.5)
        self.level_embed = nn.Parameter(torch.zeros(LEVELS, WIDTH))
        self.encoder = DeformableDetrTransformerEncoder(
            LAYERS, dict(self_attn_cfg=ATTENTION, ffn_cfg=FEEDFORWARD)
        )
        self.detection_queries = named(ffn=FFN(WIDTH, 512, ffn_drop=0.1), norm=nn.LayerNorm(WIDTH))
        self.tracking_queries = named(linear=nn.Linear(WIDTH, WIDTH))
        self.decoder = named(detection=decoder(), tracking=decoder())
        self.detection_fusion, self.tracking_fusion = fusion(), fusion()
        box = {name: branch(64, 2) for name in ("subcell_offset", "box_offset", "size")}
        self.bbox_head = named(heatmap=branch(64, 1), box=named(**box), displacement=branch(129, 2))
        self.previous: Tensor | None = None

    def encode(self, image: Tensor) -> tuple[Tensor, dict]:
        maps = self.neck(self.backbone(image))
        sizes = torch.tensor([level.shape[2:] for level in maps], device=image.device)
        counts = sizes.prod(1)
        where = dict(spatial_shapes=sizes, level_start_index=counts.cumsum(0) - counts)
        codes = [
            self.position(None, level) + code[:, None, None]
            for level, code in zip(maps, self.level_embed, strict=True)
        ]
        tokens, position = (torch.cat([x.flatten(2).mT for x in xs], 1) for xs in (maps, codes))
        ratios = image.new_ones(1, LEVELS, 2)
        memory = self.encoder(tokens, position, None, valid_ratios=ratios, **where)
        centres = self.encoder.get_encoder_reference_points(sizes, ratios, image.device)
        where["reference_points"] = centres
        return memory, where

    def layers(self, memory: Tensor, previous: Tensor, where: dict) -> list[tuple[Tensor, Tensor]]:
        queries = self.detection_queries.norm(self.detection_queries.ffn(memory.detach()))
        detected = decode(self.decoder.detection, queries, memory, where)
        queries = self.tracking_queries.linear(queries.detach()).relu()
        tracked = decode(self.decoder.tracking, queries, previous, where)
        return list(zip(detected, tracked, strict=True))

    def maps(self, layer: tuple, where: dict, previous_heatmap: Tensor) -> dict[str, Tensor]:
        detection = fuse(self.detection_fusion, layer[0], where["spatial_shapes"])
        tracking = fuse(self.tracking_fusion, layer[1], where["spatial_shapes"])
        joined = torch.cat([detection.detach(), tracking, previous_heatmap], 1)
        heads = {**self.bbox_head.box, "heatmap": self.bbox_head.heatmap}
        inputs = dict.fromkeys(heads, detection) | {"displacement": joined}
        heads["displacement"] = self.bbox_head.displacement
        return {
            name: head.output(head.hidden(inputs[name]).relu_()) for name, head in heads.items()
        }

    def forward(self, image: Tensor, previous_heatmap: Tensor) -> dict[str, Tensor]:
        memory, where = self.encode(image)
        previous, self.previous = memory if self.previous is None else self.previous, memory
        return self.maps(self.layers(memory, previous, where)[-1], where, previous_heatmap)

    def loss(
        self,
        image: Tensor,
        previous_image: Tensor,
        targets: DetectionTargets,
        backwards: BackwardTargets,
    ) -> dict[str, Tensor]:
        """For a frame whose objects were all seen before."""
        memory, where = self.encode(image)
        with torch.no_grad():
            previous, _ = self.encode(previous_image)
        objects, sums = targets.objects, Counter()
        expected = {**objects._asdict(), "displacement": backwards.displacement}
        for layer in self.layers(memory, previous, where):
            maps = self.maps(layer, where, backwards.previous_heatmap)
            scores = maps.pop("heatmap").sigmoid().clamp(1e-4, 1 - 1e-4)
            sums["heatmap"] += gaussian_focal_loss(scores, targets.heatmap, reduction="sum")
            for name, values in maps.items():
                found = values[0, :, objects.cells[:, 1], objects.cells[:, 0]].T
                found = found.relu() if name in ("subcell_offset", "size") else found
                sums[name] += (found - expected[name]).abs().sum() / 2
        return {f"loss_{k}": LOSS_WEIGHTS[k] * x / len(objects.cells) for k, x in sums.items()}


def decode(decoder: nn.ModuleDict, queries: Tensor, memory: Tensor, where: dict) -> list[Tensor]:
    x, outputs = queries, []
    for layer in decoder.layers:
        x = layer.norms[0](layer.cross_attn(x, value=memory, query_pos=queries, **where))
        outputs.append(x := layer.norms[1](layer.ffn(x)))
    return outputs


def fuse(fusion: nn.ModuleDict, tokens: Tensor, sizes: Tensor) -> Tensor:
    parts = zip(tokens.mT.split(sizes.prod(1).tolist(), 2), sizes.tolist(), strict=True)
    levels = [level.unflatten(2, size) for level, size in parts]
    x = levels.pop()
    for block in (*reversed(fusion.blocks), fusion.output_block):
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        if levels:
            x = x + levels.pop()
        x = apply_block(block, x)
    return x


def apply_block(block: nn.ModuleDict, x: Tensor) -> Tensor:
    offset, mask = block.conv.conv_offset(x).split([18, 9], 1)
    return block.norm(block.conv(x, offset, mask.sigmoid())).relu_()
