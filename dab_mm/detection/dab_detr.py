"""DAB-DETR (Liu et al., arXiv 2201.12329)."""

from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from dab_mm.detection.anchors import FrozenCentreAnchors
from dab_mm.detection.decoder import Memory
from dab_mm.detection.detector import TransformerDetector
from dab_mm.layers.tokens import padding_mask
from dab_mm.registry import MODELS, PartConfig, build_part

_NO_OBJECT_LOGIT = -30.0


class Queries(NamedTuple):
    content: Tensor  # [B, Q, D]
    anchors: Tensor  # [B, Q, query_dim]
    proposals: tuple[Tensor, Tensor] | None = None  # where the encoder chose them: logits, boxes


@MODELS.register_module()
class DABDETR(TransformerDetector):
    """Each query is an anchor box, which the decoder refines layer by layer.

    It accepts MMDetection's DAB-DETR config unchanged.

    Args:
        num_queries: The number of anchors.
        num_patterns: If above 0, repeat the anchors so many times, each repeat with a learned
            content vector of its own.
        with_random_refpoints: Draw the anchors' x and y uniformly, and never train them.
        denoising: The config of `DenoisingQueries`, to train with them too.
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
        denoising: PartConfig | None = None,
        **parts: Any,
    ) -> None:
        if any(bbox_head.get(f"{part}_embed_diff_each_layer") for part in ("bbox", "class")):
            bbox_head = {**bbox_head, "num_layers": decoder["num_layers"]}
        super().__init__(decoder=decoder, bbox_head=bbox_head, **parts)
        anchor_table = FrozenCentreAnchors if with_random_refpoints else nn.Embedding
        self.query_embedding: Any = anchor_table(num_queries, self.decoder.query_dim)
        self.patterns = (
            nn.Embedding(num_patterns, self.decoder.embed_dims) if num_patterns else None
        )
        sizes = dict(num_classes=self.bbox_head.num_classes, embed_dims=self.decoder.embed_dims)
        self.denoising = (
            None if denoising is None else build_part(denoising, type="DenoisingQueries", **sizes)
        )

    def queries(self, memory: Any) -> Queries:
        anchors = self.query_embedding.weight.sigmoid()
        if self.patterns is None:
            content = anchors.new_zeros(anchors.shape[0], self.decoder.embed_dims)
        else:
            content = self.patterns.weight.repeat_interleave(anchors.shape[0], 0)
            anchors = anchors.repeat(self.patterns.num_embeddings, 1)
        batch = (memory.content.shape[0], -1, -1)
        return Queries(content.expand(batch), anchors.expand(batch))

    def decode(self, memory: Memory) -> tuple[Tensor, Tensor]:
        content, anchors, _ = self.queries(memory)
        return self.decoder(content, anchors, memory, self.bbox_head.fc_reg)

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        """The head's losses, and under ``dn_`` and ``enc_`` the denoising's and the proposals'."""
        self.accept_loaded_weights()
        head, samples = self.bbox_head, batch_data_samples
        noisy, attn_mask, first = self.denoising and self.denoising(samples), None, 0
        with self.in_precision(batch_inputs):
            memory = self.encode(batch_inputs, padding_mask(batch_inputs, samples))
            content, anchors, proposals = self.queries(memory)
            if noisy:
                attn_mask, first = noisy.attn_mask(content.shape[1]), len(noisy.groups)
                content = torch.cat([noisy.content, content], 1)
                anchors = torch.cat([noisy.anchors[..., : anchors.shape[2]], anchors], 1)
            outputs = self.decoder(content, anchors, memory, head.fc_reg, attn_mask)

        losses = head.loss(*(output[:, :, first:] for output in outputs), samples)
        if noisy:
            logits, boxes = head(*(output[:, :, :first] for output in outputs))
            logits = logits.masked_fill(noisy.unused[..., None], _NO_OBJECT_LOGIT)
            losses |= _prefixed("dn_", head.loss_by_feat(logits, boxes, samples, noisy.pairs))
        if proposals:
            losses |= _prefixed("enc_", head.loss_by_feat(*(x[None] for x in proposals), samples))
        return losses


def _prefixed(prefix: str, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace("loss", f"{prefix}loss"): loss for name, loss in losses.items()}
