"""Conditional DETR (Meng et al., arXiv 2108.06152)."""

from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.detection.detector import TransformerDetector
from dab_mm.layers import ImageTokens
from dab_mm.registry import MODELS


@MODELS.register_module()
class ConditionalDETR(TransformerDetector):
    """Each query is a learned vector, with a reference point that tells it where to attend.

    It accepts MMDetection's Conditional DETR config unchanged. `parts` are
    `TransformerDetector`'s arguments.
    """

    default_encoder = "TransformerEncoder"
    default_decoder = "ConditionalDecoder"

    def __init__(self, num_queries: int = 300, **parts: Any) -> None:
        super().__init__(**parts)
        self.query_embedding = nn.Embedding(num_queries, self.decoder.embed_dims)
        self.reference_points = None
        if self.decoder.learned_points:
            self.reference_points = nn.Embedding(num_queries, 2)

    def decode(self, memory: ImageTokens) -> tuple[Tensor, Tensor]:
        """The decoder's hidden states [L, B, Q, D] and their reference points [L, B, Q, 2]."""
        query_pos = self.query_embedding.weight
        if self.reference_points is None:
            with torch.autocast(query_pos.device.type, enabled=False):
                point_logits = self.decoder.ref_point_head(query_pos)
        else:
            point_logits = self.reference_points.weight

        batch_size = memory.content.shape[0]
        content = query_pos.new_zeros(query_pos.shape).expand(batch_size, -1, -1)
        query_pos = query_pos.expand(batch_size, -1, -1)
        points = point_logits.sigmoid().expand(batch_size, -1, -1)
        return self.decoder(content, query_pos, points, memory)
