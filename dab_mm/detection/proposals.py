"""Taking a decoder's first anchors from the encoder's tokens."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dab_mm.detection.anchors import build_box_mlp, refine
from dab_mm.detection.queries import NO_OBJECT_LOGIT, Proposals, Queries
from dab_mm.layers import Linear, PyramidTokens

FINEST_PRIOR_SIZE = 0.05  # as a share of the image; it doubles with each level
PRIOR_CELLS, MAX_PRIOR_SIZE = 4, 0.9  # of dense proposals
# A candidate's prior must lie strictly between 0.01 and 0.99. The centres of 50 or 150 cells fall
# on those very bounds, so a little is added to keep rounding from deciding.
PRIOR_MARGIN = 0.01 + 1e-6


class Proposer(nn.Module):
    """Scores every token. A subclass makes queries of the best ones."""

    def __init__(self, embed_dims: int, classifier: nn.Module) -> None:
        super().__init__()
        self.project = nn.Sequential(Linear(embed_dims, embed_dims), nn.LayerNorm(embed_dims))
        self.fc_cls = classifier
        self.fc_reg = build_box_mlp(embed_dims)

    def rank(self, memory: PyramidTokens, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The projected tokens [B, S, D], their logits [B, S, C], and the indices [B, Q] of each
        image's `count` best ones, or of all if it has fewer.
        """
        # In bfloat16, many scores would tie.
        with torch.autocast(memory.content.device.type, enabled=False):
            tokens = self.project(memory.content)
            logits = self.fc_cls(tokens)
        scores = logits.amax(-1)
        if memory.padding is not None:
            scores = scores.masked_fill(memory.padding, -torch.inf)
        return tokens, logits, scores.topk(min(count, scores.shape[1])).indices


class ProposalHead(Proposer):
    """The best tokens each refine a prior box around their centre. Only they are trained."""

    def forward(self, memory: PyramidTokens, num_proposals: int) -> Proposals:
        tokens, logits, best = self.rank(memory, num_proposals)
        priors = _select(_prior_boxes(memory), best)
        boxes = refine(priors, self.fc_reg, _select(tokens, best))
        return Proposals(_select(logits, best), boxes)


class DenseProposalHead(Proposer):
    """Every token proposes a box and is trained, and a query starts with its token's content.

    A prior's size is counted in cells, so that it is the same in a crop as in the whole image.
    """

    def forward(self, memory: PyramidTokens, num_queries: int) -> Queries:
        tokens, logits, best = self.rank(memory, num_queries)
        if memory.padding is not None:
            logits = logits.masked_fill(memory.padding[..., None], NO_OBJECT_LOGIT)
        boxes = refine(_prior_boxes_in_cells(memory), self.fc_reg, tokens)
        content, anchors = _select(tokens, best).detach(), _select(boxes, best).detach()
        return Queries(content, anchors, Proposals(logits, boxes))


class Candidates(NamedTuple):
    """Tokens that may propose a box, as in Deformable DETR and DINO.

    Those at an image's very edge or in its padding are blank, and propose a box of ones.
    """

    tokens: Tensor  # [B, N, D]
    logits: Tensor  # [B, N, C]
    priors: Tensor  # [B, N, 4]

    @staticmethod
    def of(
        memory: PyramidTokens, project: nn.Module, norm: nn.Module, classifier: nn.Module
    ) -> "Candidates":
        """All S tokens of `memory`."""
        priors = _prior_boxes(memory)
        if memory.padding is not None:
            priors = priors.masked_fill(memory.padding[..., None], 1)
        # In bfloat16, many scores would tie.
        with torch.autocast(priors.device.type, enabled=False):
            tokens = norm(project(memory.content.masked_fill(_is_blank(priors), 0)))
            return Candidates(tokens, classifier(tokens), priors)

    def best(self, scores: Tensor, count: int) -> "Candidates":
        """Each image's `count` best by `scores` [B, N], or all if it has fewer."""
        indices = scores.topk(min(count, scores.shape[1])).indices
        return Candidates(*(_select(values, indices) for values in self))

    def proposals(self, box_mlp: nn.Module) -> Proposals:
        boxes = refine(self.priors, box_mlp, self.tokens)
        return Proposals(self.logits, boxes.masked_fill(_is_blank(self.priors), 1))


def _is_blank(priors: Tensor) -> Tensor:
    """From `priors` [B, N, 4] to [B, N, 1]."""
    return torch.minimum(priors, 1 - priors).amin(-1, keepdim=True) < PRIOR_MARGIN


def _prior_boxes_in_cells(memory: PyramidTokens) -> Tensor:
    """A box [B, S, 4] of `PRIOR_CELLS` a side around each token's centre."""
    sizes = []
    for (height, width), ratio in zip(memory.sizes, memory.valid_ratios.unbind(1), strict=True):
        num_cells = torch.stack([ratio[:, 0] * width, ratio[:, 1] * height], 1)
        size = (PRIOR_CELLS / num_cells).clamp(max=MAX_PRIOR_SIZE)
        sizes.append(size[:, None].expand(-1, height * width, -1))
    return torch.cat([memory.centres_in_image(), torch.cat(sizes, 1)], -1)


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
