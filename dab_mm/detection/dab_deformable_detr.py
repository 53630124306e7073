"""DAB-Deformable-DETR: DAB-DETR's anchors on Deformable DETR's attention."""

from typing import Any

import torch
from torch import Tensor, nn

from dab_mm.detection.anchors import new_box_mlp, refine
from dab_mm.detection.dab_detr import DABDETR, Queries
from dab_mm.errors import InputError
from dab_mm.layers import Linear, PyramidTokens
from dab_mm.registry import MODELS

FINEST_PRIOR_SIZE = 0.05  # of the picture; it doubles with each level


@MODELS.register_module()
class DABDeformableDETR(DABDETR):
    """Each query has a learned content vector. `settings` are `DABDETR`'s.

    With `anchors_from_encoder` (Zhang et al., arXiv 2203.03605), the first anchors are not learned,
    but are the boxes that the encoder's most promising tokens propose.
    """

    default_encoder = "DeformableEncoder"
    default_decoder = "DeformableAnchorDecoder"

    def __init__(self, anchors_from_encoder: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        if self.patterns is not None:
            raise InputError("DABDeformableDETR learns each query's content, so it has no patterns")
        width = self.decoder.embed_dims
        self.level_embed = nn.Parameter(torch.randn(self.encoder.num_levels, width))
        self.content_embedding = nn.Embedding(len(self.query_embedding.weight), width)
        self.proposer = None
        if anchors_from_encoder:
            self.proposer = Proposer(width, self.bbox_head.new_classifier())
            self.query_embedding = None

    def encode(self, images: Tensor, padding: Tensor | None) -> PyramidTokens:
        maps = [features.to(images.dtype) for features in self.extract_feat(images)]
        tokens = PyramidTokens.of(maps, padding, self.positional_encoding, self.level_embed)
        return self.encoder(tokens)

    def queries(self, memory: PyramidTokens) -> Queries:
        content = self.content_embedding.weight.expand(memory.content.shape[0], -1, -1)
        if self.proposer is None:
            return Queries(content, super().queries(memory).anchors)
        logits, boxes = self.proposer(memory, content.shape[1])
        anchors = boxes.detach()[..., : self.decoder.query_dim]
        return Queries(content[:, : boxes.shape[1]], anchors, (logits, boxes))


class Proposer(nn.Module):
    """Scores every token, and has the best ones each refine a square around their centre."""

    def __init__(self, width: int, classifier: nn.Module) -> None:
        super().__init__()
        self.project = nn.Sequential(Linear(width, width), nn.LayerNorm(width))
        self.fc_cls, self.fc_reg = classifier, new_box_mlp(width)

    def forward(self, memory: PyramidTokens, count: int) -> tuple[Tensor, Tensor]:
        with torch.autocast(memory.content.device.type, enabled=False):  # or scores would tie
            tokens = self.project(memory.content)
            logits = self.fc_cls(tokens)
        scores = logits.amax(-1)
        if memory.padding is not None:
            scores = scores.masked_fill(memory.padding, -torch.inf)
        best = scores.topk(min(count, scores.shape[1])).indices[..., None]

        sides = [
            tokens.new_full((height * width, 2), FINEST_PRIOR_SIZE * 2**level)
            for level, (height, width) in enumerate(memory.sizes)
        ]
        centres = memory.picture_centres()
        priors = torch.cat([centres, torch.cat(sides).expand_as(centres)], -1)
        priors, tokens, logits = (
            x.gather(1, best.expand(-1, -1, x.shape[2])) for x in (priors, tokens, logits)
        )
        return logits, refine(priors, self.fc_reg, tokens)
