"""Transformer encoders over the image's tokens."""

from mmcv.cnn import build_norm_layer
from torch import Tensor, nn

from dab_mm.layers.feedforward import MLP
from dab_mm.layers.tokens import ImageTokens
from dab_mm.registry import MODELS, PartConfig, build_layer, build_part


def build_norm(config: PartConfig | None, channels: int) -> nn.Module:
    """The norm that `config` describes, by default a `LayerNorm`."""
    return build_norm_layer(config or dict(type="LN"), channels)[1]


@MODELS.register_module()
class EncoderLayer(nn.Module):
    """Self-attention and the FFN, each with its residual and then a norm."""

    def __init__(
        self, self_attn_cfg: PartConfig, ffn_cfg: PartConfig, norm_cfg: PartConfig | None = None
    ) -> None:
        super().__init__()
        self.self_attn = build_part(self_attn_cfg, type="MultiheadAttention", batch_first=True)
        self.ffn = build_part(ffn_cfg, type="FFN")
        self.embed_dims: int = self.self_attn.embed_dims
        self.norms = nn.ModuleList(build_norm(norm_cfg, self.embed_dims) for _ in range(2))

    def forward(self, content: Tensor, position: Tensor, padding: Tensor | None) -> Tensor:
        """Update `content` [B, S, D]. The arguments are the fields of `ImageTokens`."""
        content = self.self_attn(
            query=content,
            key=content,
            query_pos=position,
            key_pos=position,
            key_padding_mask=padding,
        )
        content = self.norms[0](content)
        return self.norms[1](self.ffn(content))


@MODELS.register_module()
class TransformerEncoder(nn.Module):
    """DETR's encoder."""

    def __init__(self, num_layers: int, layer_cfg: PartConfig) -> None:
        super().__init__()
        layers = [build_layer(layer_cfg, EncoderLayer) for _ in range(num_layers)]
        self.layers = nn.ModuleList(layers)
        self.embed_dims = layers[0].embed_dims

    def forward(self, tokens: ImageTokens) -> ImageTokens:
        """The same tokens, with new `content` [B, S, D]."""
        content, position, padding = tokens
        for layer in self.layers:
            content = layer(content, self.layer_position(content, position), padding)
        return ImageTokens(content, position, padding)

    def layer_position(self, content: Tensor, position: Tensor) -> Tensor:
        """The positional encoding for a layer whose input is `content`."""
        return position


@MODELS.register_module()
class ScaledPositionEncoder(TransformerEncoder):
    """DAB-DETR's encoder: each layer scales the positional encoding by an MLP of its input."""

    def __init__(self, num_layers: int, layer_cfg: PartConfig) -> None:
        super().__init__(num_layers, layer_cfg)
        self.query_scale = MLP(self.embed_dims, self.embed_dims, self.embed_dims)

    def layer_position(self, content: Tensor, position: Tensor) -> Tensor:
        return position * self.query_scale(content)
