"""DAB-Deformable-DETR: DAB-DETR's anchors on Deformable DETR's attention."""

from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.detection.anchor_detector import AnchorDetector, Proposals, Queries
from dab_mm.detection.anchors import build_anchor_table, build_box_mlp, refine
from dab_mm.errors import InputError
from dab_mm.layers import Linear, PyramidTokens
from dab_mm.registry import MODELS, PartConfig

FINEST_PRIOR_SIZE = 0.05  # as a share of the image; it doubles with each level


@MODELS.register_module()
class DABDeformableDETR(AnchorDetector):
    """Each query is an anchor box and a learned content vector.

    Args:
        anchors_from_encoder: Don't learn the first anchors, but take the boxes that the encoder's
            highest-scoring tokens propose (Zhang et al., arXiv 2203.03605).
        num_patterns: Must be 0. It is accepted so that a config can inherit from DAB-DETR's.

    The other arguments are as for `DABDETR`.
    """

    default_encoder = "DeformableEncoder"
    default_decoder = "DeformableAnchorDecoder"

    def __init__(
        self,
        num_queries: int = 300,
        anchors_from_encoder: bool = False,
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
        self.content_embedding = nn.Embedding(num_queries, embed_dims)
        self.proposer = None
        if anchors_from_encoder:
            self.proposer = ProposalHead(embed_dims, self.bbox_head.build_classifier())

    def queries(self, memory: PyramidTokens) -> Queries:
        """The learned content, with the learned anchors or with the encoder's proposals."""
        batch_size = memory.content.shape[0]
        content = self.content_embedding.weight.expand(batch_size, -1, -1)
        if self.proposer is None:
            anchors = self.query_embedding.weight.sigmoid()
            return Queries(content, anchors.expand(batch_size, -1, -1))
        proposals = self.proposer(memory, content.shape[1])
        anchors = proposals.boxes.detach()[..., : self.decoder.query_dim]
        content = content[:, : anchors.shape[1]]  # a small image has fewer tokens than queries
        return Queries(content, anchors, proposals)


class ProposalHead(nn.Module):
    """Scores every token. The best ones each refine a prior box around their centre."""

    def __init__(self, embed_dims: int, classifier: nn.Module) -> None:
        super().__init__()
        self.project = nn.Sequential(Linear(embed_dims, embed_dims), nn.LayerNorm(embed_dims))
        self.fc_cls = classifier
        self.fc_reg = build_box_mlp(embed_dims)

    def forward(self, memory: PyramidTokens, num_proposals: int) -> Proposals:
        """The proposals of each image's `num_proposals` best tokens, or of all if it has fewer."""
        # In bfloat16, many scores would tie.
        with torch.autocast(memory.content.device.type, enabled=False):
            tokens = self.project(memory.content)
            logits = self.fc_cls(tokens)
        scores = logits.amax(-1)
        if memory.padding is not None:
            scores = scores.masked_fill(memory.padding, -torch.inf)
        best = scores.topk(min(num_proposals, scores.shape[1])).indices

        priors = _select(_prior_boxes(memory), best)
        boxes = refine(priors, self.fc_reg, _select(tokens, best))
        return Proposals(_select(logits, best), boxes)


def _prior_boxes(memory: PyramidTokens) -> Tensor:
    """A box [B, S, 4] around each token's centre, whose size depends on the token's level."""
    centres = memory.centres_in_image()
    sizes = [
        centres.new_full((height * width, 2), FINEST_PRIOR_SIZE * 2**level)
        for level, (height, width) in enumerate(memory.sizes)
    ]
    return torch.cat([centres, torch.cat(sizes).expand_as(centres)], -1)


def _select(values: Tensor, indices: Tensor) -> Tensor:
    """The rows of `values` [B, S, ...] at `indices` [B, Q]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
