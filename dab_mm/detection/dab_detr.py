"""DAB-DETR (Liu et al., arXiv 2201.12329)."""

from typing import Any

from torch import nn

from dab_mm.detection.anchor_detector import AnchorDetector
from dab_mm.detection.anchors import build_anchor_table
from dab_mm.detection.queries import Queries
from dab_mm.layers.tokens import Memory
from dab_mm.registry import MODELS, PartConfig


@MODELS.register_module()
class DABDETR(AnchorDetector):
    """Each query is an anchor box, which the decoder refines layer by layer.

    It accepts MMDetection's DAB-DETR config unchanged.

    Args:
        num_queries: The number of anchors.
        num_patterns: If above 0, repeat the anchors so many times, each repeat with a learned
            content vector of its own.
        with_random_refpoints: Draw the anchors' x and y uniformly, and never train them.
        denoising: The config of `DenoisingQueries`, to train with them too.
        parts: `TransformerDetector`'s arguments.
    """

    default_encoder = "ScaledPositionEncoder"
    default_decoder = "AnchorRefineDecoder"

    def __init__(
        self,
        num_queries: int = 300,
        num_patterns: int = 0,
        with_random_refpoints: bool = False,
        denoising: PartConfig | None = None,
        **parts: Any,
    ) -> None:
        super().__init__(**parts)
        query_dim, embed_dims = self.decoder.query_dim, self.decoder.embed_dims
        self.query_embedding = build_anchor_table(num_queries, query_dim, with_random_refpoints)
        self.patterns = nn.Embedding(num_patterns, embed_dims) if num_patterns else None
        self.denoising = self.build_denoising(denoising)

    def queries(self, memory: Memory) -> Queries:
        """The learned anchors, the same for every image. Their content is zero, or a pattern."""
        anchors = self.query_embedding.weight.sigmoid()
        num_anchors = anchors.shape[0]
        if self.patterns is None:
            content = anchors.new_zeros(num_anchors, self.decoder.embed_dims)
        else:
            content = self.patterns.weight.repeat_interleave(num_anchors, 0)
            anchors = anchors.repeat(self.patterns.num_embeddings, 1)
        batch_size = memory.content.shape[0]
        return Queries(content.expand(batch_size, -1, -1), anchors.expand(batch_size, -1, -1))
