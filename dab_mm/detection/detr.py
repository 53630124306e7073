"""DETR (Carion et al., arXiv 2005.12872), the baseline."""

from typing import Any

from torch import Tensor, nn

from dab_mm.detection.detector import TransformerDetector
from dab_mm.layers import ImageTokens
from dab_mm.registry import MODELS


@MODELS.register_module()
class DETR(TransformerDetector):
    """Each query is a learned vector. `parts` are `TransformerDetector`'s arguments."""

    default_encoder = "TransformerEncoder"
    default_decoder = "TransformerDecoder"

    def __init__(self, num_queries: int = 100, **parts: Any) -> None:
        super().__init__(**parts)
        self.query_embedding = nn.Embedding(num_queries, self.decoder.embed_dims)

    def decode(self, memory: ImageTokens) -> tuple[Tensor]:
        """The decoder's hidden states [L, B, Q, D]."""
        batch_size = memory.content.shape[0]
        query_pos = self.query_embedding.weight.expand(batch_size, -1, -1)
        content = query_pos.new_zeros(query_pos.shape)
        return (self.decoder(content, query_pos, memory),)
