"""DAB-Deformable-DETR: DAB-DETR's anchors on Deformable DETR's attention."""

from typing import Any, Literal

from torch import nn

from dab_mm.detection.anchor_detector import AnchorDetector
from dab_mm.detection.anchors import build_anchor_table
from dab_mm.detection.proposals import DenseProposalHead, ProposalHead
from dab_mm.detection.queries import Queries
from dab_mm.errors import InputError
from dab_mm.layers import PyramidTokens
from dab_mm.registry import MODELS, PartConfig


@MODELS.register_module()
class DABDeformableDETR(AnchorDetector):
    """Each query is an anchor box and a learned content vector.

    Args:
        anchors_from_encoder: Don't learn the first anchors, but take the boxes that the encoder's
            highest-scoring tokens propose (Zhang et al., arXiv 2203.03605). With "dense", every
            token is trained to propose, and gives its query the content too.
        num_patterns: Must be 0. It is accepted so that a config can inherit from DAB-DETR's.

    The other arguments are as for `DABDETR`.
    """

    default_encoder = "DeformableEncoder"
    default_decoder = "DeformableAnchorDecoder"

    def __init__(
        self,
        num_queries: int = 300,
        anchors_from_encoder: bool | Literal["dense"] = False,
        num_patterns: int = 0,
        with_random_refpoints: bool = False,
        denoising: PartConfig | None = None,
        **parts: Any,
    ) -> None:
        if num_patterns:
            raise InputError("DABDeformableDETR learns each query's content, so it has no patterns")
        super().__init__(**parts)
        query_dim, embed_dims = self.decoder.query_dim, self.decoder.embed_dims
        if not anchors_from_encoder:
            self.query_embedding = build_anchor_table(num_queries, query_dim, with_random_refpoints)
        self.denoising = self.build_denoising(denoising)
        self.num_queries = num_queries
        self.proposer: nn.Module | None = None
        if anchors_from_encoder == "dense":
            self.proposer = DenseProposalHead(embed_dims, self.bbox_head.build_classifier())
        else:
            self.content_embedding = nn.Embedding(num_queries, embed_dims)
            if anchors_from_encoder:
                self.proposer = ProposalHead(embed_dims, self.bbox_head.build_classifier())

    def queries(self, memory: PyramidTokens) -> Queries:
        """The learned content, with the learned anchors or with the encoder's proposals."""
        if isinstance(self.proposer, DenseProposalHead):
            content, anchors, proposals = self.proposer(memory, self.num_queries)
            return Queries(content, anchors[..., : self.decoder.query_dim], proposals)
        batch_size = memory.content.shape[0]
        content = self.content_embedding.weight.expand(batch_size, -1, -1)
        if self.proposer is None:
            anchors = self.query_embedding.weight.sigmoid()
            return Queries(content, anchors.expand(batch_size, -1, -1))
        proposals = self.proposer(memory, content.shape[1])
        anchors = proposals.boxes.detach()[..., : self.decoder.query_dim]
        content = content[:, : anchors.shape[1]]  # a small image has fewer tokens than queries
        return Queries(content, anchors, proposals)
