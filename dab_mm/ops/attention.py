"""Multi-head attention on projected queries, keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dab_mm.compat.torch_modes import is_in_forward_ad
from dab_mm.ops.backends import operator


@operator
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding: Tensor | None,
    dropout: float,
    attn_mask: Tensor | None = None,
) -> Tensor:
    """Attend from `query` [B, Q, heads, K] to `key` [B, S, heads, K] and `value` [B, S, heads, V].

    `key_padding` [B, S] is True at keys to leave out, and `attn_mask` [Q, S] at pairs. Returns the
    heads joined, [B, Q, heads * V].
    """
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    allowed = None if key_padding is None else ~key_padding[:, None, None]
    if attn_mask is not None:
        allowed = ~attn_mask if allowed is None else allowed & ~attn_mask
    if is_in_forward_ad():  # which PyTorch's fused attention doesn't support
        heads = F.dropout(attention_weights(query, key, allowed), dropout) @ value
    else:
        heads = _fused_attention(query, key, value, allowed, dropout)
    return heads.transpose(1, 2).flatten(2)


def attention_weights(query: Tensor, key: Tensor, allowed: Tensor | None) -> Tensor:
    """From `query` [..., Q, K] and `key` [..., S, K] to [..., Q, S].

    `allowed` broadcasts to that shape. A query that is allowed no key gets weights of zero.
    """
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    if allowed is None:
        return scores.softmax(-1)
    return scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1) * allowed


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, dropout: float
) -> Tensor:
    value_width = value.shape[-1]
    if value.is_cpu and value_width < key.shape[-1]:  # PyTorch's CPU kernel needs equal widths
        value = F.pad(value, (0, key.shape[-1] - value_width))
    return F.scaled_dot_product_attention(query, key, value, allowed, dropout)[..., :value_width]
