"""Conditional DETR (Meng et al., arXiv 2108.06152)."""

from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.detection.detr import DETR
from dab_mm.layers import ImageTokens
from dab_mm.registry import MODELS


@MODELS.register_module()
class ConditionalDETR(DETR):
    """Each query is a learned vector, with a reference point that tells it where to look.

    It accepts MMDetection's Conditional DETR config unchanged.
    """

    default_decoder = "ConditionalDecoder"

    def __init__(self, num_queries: int = 300, **parts: Any) -> None:
        super().__init__(num_queries, **parts)
        learned = self.decoder.ref_point_head is None
        self.reference_points = nn.Embedding(num_queries, 2) if learned else None

    def decode(self, memory: ImageTokens) -> tuple[Tensor, ...]:
        query_pos, table = self.query_embedding.weight, self.reference_points
        with torch.autocast(query_pos.device.type, enabled=False):
            points = self.decoder.ref_point_head(query_pos) if table is None else table.weight
        batch = (memory.content.shape[0], -1, -1)
        content = query_pos.new_zeros(query_pos.shape).expand(batch)
        return self.decoder(
            content, points.sigmoid().expand(batch), memory, None, query_pos=query_pos.expand(batch)
        )
