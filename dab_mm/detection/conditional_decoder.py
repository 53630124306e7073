"""Conditional DETR's decoder, and the steps that DAB-DETR's takes over from it."""

from typing import Any

from mmengine.dist import is_distributed
from torch import Tensor, nn

from dab_mm.detection.decoder import Decoder
from dab_mm.detection.decoder_layers import ConditionalDecoderLayer
from dab_mm.errors import InputError
from dab_mm.layers import MLP, ConditionalCrossAttention, ImageTokens
from dab_mm.layers.position import anchor_sine_embedding
from dab_mm.registry import MODELS


@MODELS.register_module()
class ConditionalDecoder(Decoder):
    """Each query attends around a reference point, which is the same in every layer.

    The detector gets the points from `ref_point_head`, an MLP of the positional queries. (DAB-DETR
    has an MLP of this name that goes the other way. Both names are the authors'.)

    Args:
        learned_points: Have no `ref_point_head`. The detector then learns the points directly.
        query_scale_type: See `build_query_scale`.
        settings: `Decoder`'s arguments.
    """

    layer_type = ConditionalDecoderLayer
    default_attentions = ("ConditionalSelfAttention", "ConditionalCrossAttention")

    def __init__(
        self, learned_points: bool = False, query_scale_type: str = "cond_elewise", **settings: Any
    ) -> None:
        super().__init__(**settings)
        mark_later_layers(self.layers)
        self.learned_points = learned_points
        self.query_scale = build_query_scale(query_scale_type, self.embed_dims, len(self.layers))
        if not learned_points:
            self.ref_point_head = MLP(self.embed_dims, self.embed_dims, 2)

    def forward(
        self, content: Tensor, query_pos: Tensor, points: Tensor, memory: ImageTokens
    ) -> tuple[Tensor, Tensor]:
        """From `content` and `query_pos` [B, Q, D] and normalised `points` [B, Q, 2], to the
        layers' outputs [L, B, Q, D] and each layer's points [L, B, Q, 2].
        """
        point_embedding = anchor_sine_embedding(points, self.embed_dims // 2)
        outputs = []
        for index, layer in enumerate(self.layers):
            spatial_query = point_embedding * layer_scale(self.query_scale, index, content)
            content = layer(content, query_pos, memory, spatial_query)
            outputs.append(content)
        return self.post_norm(self.stack(outputs)), self.stack([points] * len(outputs))


def mark_later_layers(layers: nn.ModuleList) -> None:
    """Only the first layer's cross-attention adds the positional query to the content."""
    for layer in layers[1:]:
        if isinstance(layer.cross_attn, ConditionalCrossAttention):
            layer.cross_attn.mark_as_later_layer()


class IdleMLP(MLP):
    """The `query_scale` of a decoder whose only layer is the first, which is never scaled.

    Checkpoints hold its weights, and their optimisers count them, so they can't be dropped or
    frozen. `DistributedDataParallel` then demands a gradient for each.
    """

    def one(self) -> Tensor | float:
        """The factor 1. In distributed training, it gives each weight a gradient of zero."""
        if not (self.training and is_distributed()):
            return 1.0
        return 1 + 0 * sum(weight.sum() for weight in self.parameters())


def build_query_scale(query_scale_type: str, embed_dims: int, num_layers: int) -> nn.Module:
    """The module that gives the factor by which a layer multiplies its spatial query.

    ``cond_elewise`` computes a vector from the query's content, and ``cond_scalar`` a number.
    ``fix_elewise`` learns a vector for each layer.
    """
    mlp = MLP if num_layers > 1 else IdleMLP
    match query_scale_type:
        case "cond_elewise":
            return mlp(embed_dims, embed_dims, embed_dims)
        case "cond_scalar":
            return mlp(embed_dims, embed_dims, 1)
        case "fix_elewise":
            return nn.Embedding(num_layers, embed_dims)
    raise InputError(
        "query_scale_type must be cond_elewise, cond_scalar or fix_elewise, "
        f"not {query_scale_type!r}"
    )


def layer_scale(query_scale: nn.Module, index: int, content: Tensor) -> Tensor | float:
    """That factor for layer `index`, whose input is `content` [B, Q, D]."""
    if isinstance(query_scale, nn.Embedding):
        return query_scale.weight[index]
    if index == 0:  # the content says nothing about the image yet
        return query_scale.one() if isinstance(query_scale, IdleMLP) else 1.0
    return query_scale(content)
