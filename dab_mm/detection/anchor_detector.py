"""What the DAB-DETRs and DINO share: decoding anchors, and training on them."""

from abc import abstractmethod
from typing import Any

from mmdet.structures import DetDataSample
from torch import Tensor, nn

from dab_mm.detection.detector import TransformerDetector
from dab_mm.detection.queries import Queries
from dab_mm.layers.tokens import Memory, padding_mask
from dab_mm.registry import PartConfig, build_part


class AnchorDetector(TransformerDetector):
    """A detector whose queries have anchors. A subclass makes `queries` and sets `denoising`."""

    denoising: nn.Module | None

    def __init__(self, decoder: PartConfig, bbox_head: PartConfig, **parts: Any) -> None:
        per_layer_options = ("bbox_embed_diff_each_layer", "class_embed_diff_each_layer")
        if any(bbox_head.get(option) for option in per_layer_options):
            bbox_head = {**bbox_head, "num_layers": decoder["num_layers"]}
        super().__init__(decoder=decoder, bbox_head=bbox_head, **parts)

    def build_denoising(self, config: PartConfig | None) -> nn.Module | None:
        """`DenoisingQueries` for this model's classes and width, or None without a `config`."""
        if config is None:
            return None
        return build_part(
            config,
            type="DenoisingQueries",
            num_classes=self.bbox_head.num_classes,
            embed_dims=self.decoder.embed_dims,
        )

    @abstractmethod
    def queries(self, memory: Any) -> Queries:
        """The queries for the B images that `memory` encodes."""

    def decode(self, memory: Memory) -> tuple[Tensor, Tensor]:
        """The decoder's hidden states [L, B, Q, D] and their anchors [L, B, Q, query_dim]."""
        content, anchors, _ = self.queries(memory)
        return self.decoder(content, anchors, memory, self.bbox_head.fc_reg)

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        """The head's losses, the denoising's under ``dn_``, and the proposals' under ``enc_``."""
        head, samples = self.bbox_head, batch_data_samples
        noisy = None if self.denoising is None else self.denoising(samples)
        with self.autocast(batch_inputs):
            memory = self.encode(batch_inputs, padding_mask(batch_inputs, samples))
            content, anchors, proposals = self.queries(memory)
            attn_mask = None
            if noisy is not None:
                content, anchors, attn_mask = noisy.prepend_to(content, anchors)
            hidden, references = self.decoder(content, anchors, memory, head.fc_reg, attn_mask)
        if proposals is None and noisy is None:  # MMDetection's heads take neither
            return head.loss(hidden, references, samples)
        return head.loss(hidden, references, samples, proposals, noisy)
