"""DAB-DETR (Liu et al., arXiv 2201.12329)."""

from typing import Any

from torch import Tensor, nn

from dab_mm.detection.anchors import FrozenCentreAnchors
from dab_mm.detection.detector import TransformerDetector
from dab_mm.layers import ImageTokens
from dab_mm.registry import MODELS, PartConfig


@MODELS.register_module()
class DABDETR(TransformerDetector):
    """Each query is an anchor box, which the decoder refines layer by layer.

    It accepts MMDetection's DAB-DETR config unchanged.

    Args:
        num_queries: The number of anchors.
        num_patterns: If above 0, repeat the anchors so many times, each repeat with a learned
            content vector of its own.
        with_random_refpoints: Draw the anchors' x and y uniformly, and never train them.
        parts: `TransformerDetector`'s other arguments.
    """

    default_encoder = "ScaledPositionEncoder"
    default_decoder = "AnchorRefineDecoder"

    def __init__(
        self,
        decoder: PartConfig,
        bbox_head: PartConfig,
        num_queries: int = 300,
        num_patterns: int = 0,
        with_random_refpoints: bool = False,
        **parts: Any,
    ) -> None:
        if bbox_head.get("bbox_embed_diff_each_layer"):
            bbox_head = {**bbox_head, "num_layers": decoder["num_layers"]}
        super().__init__(decoder=decoder, bbox_head=bbox_head, **parts)
        anchor_table = FrozenCentreAnchors if with_random_refpoints else nn.Embedding
        self.query_embedding = anchor_table(num_queries, self.decoder.query_dim)
        self.patterns = (
            nn.Embedding(num_patterns, self.decoder.embed_dims) if num_patterns else None
        )

    def decode(self, memory: ImageTokens) -> tuple[Tensor, Tensor]:
        anchors = self.query_embedding.weight.sigmoid()
        if self.patterns is None:
            content = anchors.new_zeros(anchors.shape[0], self.decoder.embed_dims)
        else:
            content = self.patterns.weight.repeat_interleave(anchors.shape[0], 0)
            anchors = anchors.repeat(self.patterns.num_embeddings, 1)
        batch = (memory.content.shape[0], -1, -1)
        return self.decoder(
            content.expand(batch), anchors.expand(batch), memory, self.bbox_head.fc_reg
        )
