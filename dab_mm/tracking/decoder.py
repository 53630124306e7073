"""TransCenter's queries, one for each token, and the two decoders that they pass through."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from dab_mm.layers import FFN, Dropout, Linear, PyramidTokens
from dab_mm.layers.deformable_encoder import DeformableLayer
from dab_mm.ops.linear import hidden_layer
from dab_mm.ops.memory import recomputed
from dab_mm.registry import MODELS, PartConfig, build_layer

# A decoder bound to one frame's memory. It takes queries [B, Q, D] and their reference points
# [B, Q, levels, 2] to every layer's output [B, Q, D].
BoundDecoder = Callable[[Tensor, Tensor], list[Tensor]]


@MODELS.register_module()
class QueryNetwork(nn.Module):
    """From tokens [B, S, D] to queries [B, S, D], by a residual MLP and a norm."""

    def __init__(self, embed_dims: int, hidden_dims: int = 512, dropout: float = 0.1) -> None:
        super().__init__()
        self.ffn = FFN(embed_dims, hidden_dims, ffn_drop=dropout)
        self.norm = nn.LayerNorm(embed_dims)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.ffn(tokens))


@MODELS.register_module()
class LinearQueryNetwork(nn.Module):
    """From tokens [B, S, D] to queries [B, S, D], by one linear layer and ReLU."""

    def __init__(self, embed_dims: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.linear = Linear(embed_dims, embed_dims)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        return hidden_layer(tokens, self.linear, dropout=self.dropout).to(tokens.dtype)


class CrossAttentionDecoder(nn.Module):
    """Layers of deformable cross-attention and an FFN.

    There is no self-attention, so a query gives the same output with or without the others.
    """

    def __init__(self, num_layers: int, layer_cfg: PartConfig, with_cp: bool) -> None:
        super().__init__()
        self.with_cp = with_cp
        layers = [build_layer(layer_cfg, DeformableLayer) for _ in range(num_layers)]
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, memory: PyramidTokens) -> BoundDecoder:
        """Project `memory` once, so that any number of queries can then be decoded against it."""
        values = [layer.attention.project(memory.content, memory.padding) for layer in self.layers]

        def decode(queries: Tensor, reference_points: Tensor) -> list[Tensor]:
            outputs = [queries]
            for layer, layer_values in zip(self.layers, values, strict=True):
                run = recomputed(layer) if self.with_cp and self.training else layer
                outputs.append(
                    run(layer_values, memory.sizes, outputs[-1], queries, reference_points)
                )
            return outputs[1:]

        return decode


@MODELS.register_module()
class DualDeformableDecoder(nn.Module):
    """Two decoders: `detection` reads the current frame, and `tracking` the previous one.

    `with_cp` saves memory in training by running each layer again in the backward pass.
    """

    def __init__(self, num_layers: int, layer_cfg: PartConfig, with_cp: bool = False) -> None:
        super().__init__()
        self.detection = CrossAttentionDecoder(num_layers, layer_cfg, with_cp)
        self.tracking = CrossAttentionDecoder(num_layers, layer_cfg, with_cp)

    def forward(
        self, memory: PyramidTokens, previous_memory: PyramidTokens
    ) -> tuple[BoundDecoder, BoundDecoder]:
        """The two decoders, each bound to its frame."""
        return self.detection(memory), self.tracking(previous_memory)
