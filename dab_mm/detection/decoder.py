"""What the decoders share, and DETR's. Each returns every layer's output."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from dab_mm.detection.decoder_layers import DecoderLayer, DETRDecoderLayer
from dab_mm.layers import ImageTokens
from dab_mm.layers.encoder import build_norm
from dab_mm.registry import MODELS, PartConfig, build_layer


class Decoder(nn.Module):
    """A stack of layers. A subclass names their type and their attentions, and adds `forward`.

    Args:
        layer_cfg: The arguments of each layer. Its `type` may name a subclass of `layer_type`.
        with_post_norm: Apply one more norm, the same one, to every layer's output.
        return_intermediate: If False, return only the last layer's output, so that L is 1.
    """

    layer_type: ClassVar[type[DecoderLayer]]
    default_attentions: ClassVar[tuple[str, str]]

    def __init__(
        self,
        num_layers: int,
        layer_cfg: PartConfig,
        post_norm_cfg: PartConfig | None = None,
        with_post_norm: bool = True,
        return_intermediate: bool = True,
    ) -> None:
        super().__init__()
        layers = [
            build_layer(layer_cfg, self.layer_type, default_attentions=self.default_attentions)
            for _ in range(num_layers)
        ]
        self.layers = nn.ModuleList(layers)
        self.embed_dims = layers[0].embed_dims
        self.post_norm = (
            build_norm(post_norm_cfg, self.embed_dims) if with_post_norm else nn.Identity()
        )
        self.return_intermediate = return_intermediate

    def stack(self, per_layer: list[Tensor]) -> Tensor:
        """From a tensor [...] for each layer to [L, ...]."""
        return torch.stack(per_layer if self.return_intermediate else per_layer[-1:])


@MODELS.register_module()
class TransformerDecoder(Decoder):
    """DETR's decoder."""

    layer_type = DETRDecoderLayer
    default_attentions = ("MultiheadAttention", "MultiheadAttention")

    def forward(self, content: Tensor, query_pos: Tensor, memory: ImageTokens) -> Tensor:
        """From `content` and `query_pos` [B, Q, D] to the layers' outputs [L, B, Q, D]."""
        outputs = []
        for layer in self.layers:
            content = layer(content, query_pos, memory)
            outputs.append(content)
        return self.post_norm(self.stack(outputs))
