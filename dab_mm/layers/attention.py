"""DETR's attention, in which position is added to content."""

from typing import Any

from torch import Tensor, nn

from dab_mm.errors import InputError
from dab_mm.layers.feedforward import Dropout
from dab_mm.ops.attention import attend
from dab_mm.ops.linear import linear
from dab_mm.registry import MODELS


class DotProductAttention(nn.Module):
    """Attends from projected queries to keys and values, all [B, tokens, heads * channels].

    It has no weights. It is a module so that a forward hook can see those tensors.
    """

    def __init__(self, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads, self.dropout = num_heads, dropout

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        padding: Tensor | None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        query, key, value = (_split_heads(x, self.num_heads) for x in (query, key, value))
        return attend(query, key, value, padding, self.dropout if self.training else 0.0, attn_mask)


def _split_heads(x: Tensor, num_heads: int) -> Tensor:
    return x.reshape(*x.shape[:-1], num_heads, x.shape[-1] // num_heads)


class Attention(nn.Module):
    """The settings of any attention. As in mmcv, `forward` includes the residual.

    `attn_drop` acts on the attention weights and `proj_drop` on the output; `dropout` sets both.
    """

    def __init__(
        self,
        embed_dims: int,
        num_heads: int,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        dropout: float = 0.0,
        batch_first: bool = True,
    ) -> None:
        super().__init__()
        if not batch_first:
            raise InputError("attention needs batch_first=True")
        if embed_dims % num_heads:
            raise InputError(f"embed_dims={embed_dims} can't be split into {num_heads} heads")
        self.embed_dims = embed_dims
        self.num_heads = num_heads
        self.attend = DotProductAttention(num_heads, attn_drop or dropout)
        self.proj_drop = Dropout(proj_drop or dropout)

    def split_heads(self, x: Tensor) -> Tensor:
        return _split_heads(x, self.num_heads)


@MODELS.register_module()
class MultiheadAttention(Attention):
    """mmcv's `MultiheadAttention`, batch first."""

    def __init__(self, embed_dims: int, num_heads: int, **options: Any) -> None:
        super().__init__(embed_dims, num_heads, **options)
        self.attn = nn.MultiheadAttention(embed_dims, num_heads)  # only holds the weights

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        query_pos: Tensor,
        key_pos: Tensor,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """From `query` [B, Q, D] and `key` [B, S, D], each with its position, to [B, Q, D].

        `key_padding_mask` [B, S] is True at keys to leave out, and `attn_mask` [Q, S] at pairs.
        """
        inputs = (query + query_pos, key + key_pos, key)
        weights, biases = self.attn.in_proj_weight.chunk(3), self.attn.in_proj_bias.chunk(3)
        queries, keys, values = map(linear, inputs, weights, biases)
        attended = self.attend(queries, keys, values, key_padding_mask, attn_mask)
        output = linear(attended, self.attn.out_proj.weight, self.attn.out_proj.bias)
        return query + self.proj_drop(output)
