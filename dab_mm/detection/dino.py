"""DINO (Zhang et al., arXiv 2203.03605)."""

import sys
from typing import Any

from torch import nn

from dab_mm.detection.anchor_detector import AnchorDetector
from dab_mm.detection.branch_heads import DINOHead
from dab_mm.detection.deformable_detr import require_levels, xavier_linear
from dab_mm.detection.proposals import Candidates
from dab_mm.detection.queries import Queries
from dab_mm.errors import InputError
from dab_mm.layers import PyramidTokens
from dab_mm.registry import MODELS, PartConfig


@MODELS.register_module()
class DINO(AnchorDetector):
    """DAB-Deformable-DETR with anchors from the encoder and contrastive denoising.

    It accepts MMDetection's DINO configs unchanged.

    Args:
        dn_cfg: The denoising, in MMDetection's terms. Without it there is none.
        with_box_refine: Must be True.
        as_two_stage: Must be True.

    The other arguments are as for `DeformableDETR`.
    """

    default_encoder = "DeformableEncoder"
    default_decoder = "DINODecoder"

    def __init__(
        self,
        decoder: PartConfig,
        bbox_head: PartConfig,
        num_queries: int = 100,
        dn_cfg: PartConfig | None = None,
        with_box_refine: bool = True,
        as_two_stage: bool = True,
        num_feature_levels: int | None = None,
        **parts: Any,
    ) -> None:
        if not (with_box_refine and as_two_stage):
            raise InputError("DINO needs with_box_refine=True and as_two_stage=True")
        DINOHead.require_in(self, bbox_head)
        branches = dict(num_layers=decoder["num_layers"], shared=False, with_proposals=True)
        super().__init__(decoder=decoder, bbox_head={**bbox_head, **branches}, **parts)
        require_levels(self.encoder, num_feature_levels)
        embed_dims = self.decoder.embed_dims
        self.query_embedding = nn.Embedding(num_queries, embed_dims)
        nn.init.xavier_uniform_(self.query_embedding.weight)
        self.memory_trans_fc = xavier_linear(embed_dims, embed_dims)
        self.memory_trans_norm = nn.LayerNorm(embed_dims)
        denoising = None if dn_cfg is None else _denoising_config(**dn_cfg)
        self.dn_query_generator = self.build_denoising(denoising)

    @property
    def denoising(self) -> nn.Module | None:  # type: ignore[override]
        """Its weights are stored under MMDetection's name."""
        return self.dn_query_generator

    def queries(self, memory: PyramidTokens) -> Queries:
        """The learned content, with the boxes that the encoder's best tokens propose."""
        classifier, box_mlp = self.bbox_head.cls_branches[-1], self.bbox_head.reg_branches[-1]
        candidates = Candidates.of(memory, self.memory_trans_fc, self.memory_trans_norm, classifier)
        best = candidates.best(candidates.logits.amax(-1), self.query_embedding.num_embeddings)
        proposals = best.proposals(box_mlp)
        batch_size, num_queries, _ = proposals.boxes.shape  # a small image has fewer tokens
        content = self.query_embedding.weight[:num_queries].expand(batch_size, -1, -1)
        return Queries(content, proposals.boxes.detach(), proposals)


def _denoising_config(
    label_noise_scale: float = 0.5,
    box_noise_scale: float = 1.0,
    group_cfg: PartConfig | None = None,
) -> dict[str, Any]:
    """From MMDetection's `dn_cfg` to the settings of `DenoisingQueries`."""
    groups = group_cfg or {}
    if groups.get("dynamic", True):  # as many groups as fit
        num_groups = max_queries = groups.get("num_dn_queries", 100)
    elif num_groups := groups.get("num_groups"):
        max_queries = sys.maxsize
    else:
        raise InputError("dn_cfg.group_cfg needs num_groups, unless it is dynamic")
    return dict(
        contrastive=True,
        num_groups=num_groups,
        max_queries=max_queries,
        box_noise=box_noise_scale,
        label_noise=label_noise_scale / 2,
    )
