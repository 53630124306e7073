"""Linear layers and stacks of them."""

from itertools import pairwise

from mmcv.cnn import build_activation_layer
from torch import Tensor, nn

from dab_mm.ops.cpu.dropout import drop
from dab_mm.ops.fast_path import fast_dtype
from dab_mm.ops.linear import linear
from dab_mm.ops.prelu import prelu
from dab_mm.registry import MODELS, PartConfig


class Linear(nn.Linear):
    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        return linear(input, self.weight, self.bias, relu)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1 and fast_dtype(input):
            return drop(input, self.p)
        return super().forward(input)


class HiddenLayer(nn.Sequential):
    """A `Linear`, its activation and dropout. A ReLU is fused with the product."""

    def forward(self, input: Tensor) -> Tensor:
        product, activation, dropout = self
        if type(activation) is nn.PReLU:
            return dropout(prelu(product(input), activation.weight))
        if type(activation) is not nn.ReLU:
            return dropout(activation(product(input)))
        if isinstance(dropout, nn.Dropout) and dropout.training and dropout.p:
            # In this order, autograd keeps one tensor of floats rather than three.
            return dropout(product(input)).relu_()
        return dropout(product(input, relu=True))


class MLP(nn.Module):
    """Linear layers through the given widths, with ReLU between them."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            x = layer(x, relu=True)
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
        activation = act_cfg or dict(type="ReLU")
        hidden_layers = [
            HiddenLayer(Linear(*pair), build_activation_layer(activation), Dropout(ffn_drop))
            for pair in pairwise(widths)
        ]
        output_layer = Linear(widths[-1], embed_dims)
        self.layers = nn.Sequential(*hidden_layers, output_layer, Dropout(ffn_drop))
        self.add_identity = add_identity

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.add_identity else self.layers(x)
