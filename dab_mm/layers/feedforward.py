"""Linear layers and stacks of them."""

from itertools import pairwise

from mmcv.cnn import build_activation_layer
from torch import Tensor, nn

from dab_mm.ops.dropout import Dropout
from dab_mm.ops.linear import Linear, hidden_layer
from dab_mm.registry import MODELS, PartConfig


class HiddenLayer(nn.Sequential):
    """A linear layer, its activation and dropout."""

    def forward(self, input: Tensor) -> Tensor:
        layer, activation, dropout = self
        return hidden_layer(input, layer, activation, dropout)


def build_activation(config: PartConfig | None) -> nn.Module:
    activation = build_activation_layer(config or dict(type="ReLU"))
    if hasattr(activation, "inplace"):  # it would overwrite what a hook has kept of its input
        activation.inplace = False
    return activation


class MLP(nn.Module):
    """Linear layers through the given widths, with ReLU between them."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            x = hidden_layer(x, layer)
        return output_layer(x)


@MODELS.register_module()
class FFN(nn.Module):
    """A transformer layer's feed-forward network, with its residual unless told otherwise."""

    def __init__(
        self,
        embed_dims: int = 256,
        feedforward_channels: int = 1024,
        num_fcs: int = 2,
        act_cfg: PartConfig | None = None,
        ffn_drop: float = 0.0,
        add_identity: bool = True,
    ) -> None:
        super().__init__()
        widths = [embed_dims] + [feedforward_channels] * (num_fcs - 1)
        hidden_layers = [
            HiddenLayer(Linear(*pair), build_activation(act_cfg), Dropout(ffn_drop))
            for pair in pairwise(widths)
        ]
        output_layer = Linear(widths[-1], embed_dims)
        self.layers = nn.Sequential(*hidden_layers, output_layer, Dropout(ffn_drop))
        self.add_identity = add_identity

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.add_identity else self.layers(x)
