"""Deformable DETR (Zhu et al., arXiv 2010.04159)."""

import math
from typing import Any

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from dab_mm.detection.branch_heads import DeformableDETRHead
from dab_mm.detection.detector import TransformerDetector
from dab_mm.detection.proposals import Candidates
from dab_mm.errors import InputError
from dab_mm.layers import Linear, PyramidTokens
from dab_mm.layers.position import sine_embedding
from dab_mm.layers.tokens import padding_mask
from dab_mm.registry import MODELS, PartConfig


@MODELS.register_module()
class DeformableDETR(TransformerDetector):
    """Each query samples the feature pyramid around a reference point or box.

    It accepts MMDetection's Deformable DETR configs unchanged.

    Args:
        with_box_refine: Give each layer its own classifier and box MLP, and let it sample around
            the boxes of the layer before.
        as_two_stage: Don't learn the queries, but make them of the encoder's best proposals.
        num_feature_levels: If it is given, it must be the attentions' `num_levels`.
        parts: `TransformerDetector`'s other arguments.
    """

    default_encoder = "DeformableEncoder"
    default_decoder = "DeformableDecoder"

    def __init__(
        self,
        decoder: PartConfig,
        bbox_head: PartConfig,
        num_queries: int = 100,
        with_box_refine: bool = False,
        as_two_stage: bool = False,
        num_feature_levels: int | None = None,
        **parts: Any,
    ) -> None:
        DeformableDETRHead.require_in(self, bbox_head)
        branches = dict(
            num_layers=decoder["num_layers"],
            shared=not with_box_refine,
            with_proposals=as_two_stage,
        )
        decoder = {**decoder, "iter_update": with_box_refine}
        super().__init__(decoder=decoder, bbox_head={**bbox_head, **branches}, **parts)
        require_levels(self.encoder, num_feature_levels)
        self.num_queries = num_queries
        self.with_box_refine, self.as_two_stage = with_box_refine, as_two_stage
        embed_dims = self.decoder.embed_dims
        if as_two_stage:
            self.memory_trans_fc = xavier_linear(embed_dims, embed_dims)
            self.memory_trans_norm = nn.LayerNorm(embed_dims)
            self.pos_trans_fc = xavier_linear(2 * embed_dims, 2 * embed_dims)
            self.pos_trans_norm = nn.LayerNorm(2 * embed_dims)
        else:
            self.query_embedding = nn.Embedding(num_queries, 2 * embed_dims)
            self.reference_points_fc = xavier_linear(embed_dims, 2)

    def decode(self, memory: PyramidTokens) -> tuple[Tensor, Tensor]:
        """The decoder's hidden states [L, B, Q, D] and their references [L, B, Q, 2 or 4]."""
        return self._decode(memory, self._candidates(memory))

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        """The head's losses, and in two stages those of every token's proposal under ``enc_``."""
        head, samples = self.bbox_head, batch_data_samples
        with self.autocast(batch_inputs):
            memory = self.encode(batch_inputs, padding_mask(batch_inputs, samples))
            candidates = self._candidates(memory)
            hidden, references = self._decode(memory, candidates)
        proposals = candidates and candidates.proposals(head.reg_branches[-1])
        return head.loss(hidden, references, samples, proposals)

    def _candidates(self, memory: PyramidTokens) -> Candidates | None:
        if not self.as_two_stage:
            return None
        classifier = self.bbox_head.cls_branches[-1]
        return Candidates.of(memory, self.memory_trans_fc, self.memory_trans_norm, classifier)

    def _decode(
        self, memory: PyramidTokens, candidates: Candidates | None
    ) -> tuple[Tensor, Tensor]:
        # In bfloat16 a reference would be off by several pixels.
        with torch.autocast(memory.content.device.type, enabled=False):
            if candidates is None:
                queries, references = self._learned_queries(memory.content.shape[0])
            else:
                queries, references = self._proposed_queries(candidates)
        query_pos, content = queries.chunk(2, -1)
        return self.decoder(content, query_pos, references, memory, self.bbox_head.fc_reg)

    def _learned_queries(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Positional queries and contents, joined as [B, Q, 2 * D], and their points [B, Q, 2]."""
        queries = self.query_embedding.weight
        points = self.reference_points_fc(queries[:, : self.decoder.embed_dims]).sigmoid()
        return queries.expand(batch_size, -1, -1), points.expand(batch_size, -1, -1)

    def _proposed_queries(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """The same with boxes [B, Q, 4], of the tokens that are likeliest to be any object."""
        best = candidates.best(candidates.logits[..., 0], self.num_queries)
        boxes = best.proposals(self.bbox_head.reg_branches[-1]).boxes.detach()
        embedding = sine_embedding(boxes * (2 * math.pi), self.decoder.embed_dims // 2, 10000)
        return self.pos_trans_norm(self.pos_trans_fc(embedding.flatten(-2))), boxes


def xavier_linear(in_features: int, out_features: int) -> Linear:
    layer = Linear(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def require_levels(encoder: nn.Module, num_feature_levels: int | None) -> None:
    """MMDetection's configs state the number of levels twice."""
    if num_feature_levels not in (None, encoder.num_levels):
        raise InputError(
            f"num_feature_levels is {num_feature_levels}, but the encoder's attention has "
            f"num_levels={encoder.num_levels}"
        )
