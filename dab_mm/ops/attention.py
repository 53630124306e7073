"""Multi-head attention on projected queries, keys and values."""

import torch.nn.functional as F
from torch import Tensor

from dab_mm.ops.cpu import attention_kernel
from dab_mm.ops.fast_path import fast_dtype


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
    if fast_dtype(query) and dropout < 1 and attention_kernel.supports(query, key, value):
        heads = attention_kernel.attend(query, key, value, key_padding, dropout, attn_mask)
        heads = heads.to(value.dtype)
    else:
        heads = _by_pytorch(query, key, value, key_padding, dropout, attn_mask)
    return heads.transpose(1, 2).flatten(2)


def _by_pytorch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding: Tensor | None,
    dropout: float,
    attn_mask: Tensor | None,
) -> Tensor:
    value_width = value.shape[-1]
    if value.is_cpu and value_width < key.shape[-1]:  # the CPU kernel needs equal widths
        value = F.pad(value, (0, key.shape[-1] - value_width))
    allowed = None if key_padding is None else ~key_padding[:, None, None]
    if attn_mask is not None:
        allowed = ~attn_mask if allowed is None else allowed & ~attn_mask
    return F.scaled_dot_product_attention(query, key, value, allowed, dropout)[..., :value_width]
