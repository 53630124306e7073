"""Multi-head attention on projected queries, keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dab_mm.ops.linear import linear
from dab_mm.ops.onednn import fast_dtype, needs_grad

# The numbers of scores in a head for which oneDNN beats PyTorch's fused kernel: enough to pay for
# the calls, and few enough to stay in the cache.
_ONEDNN_SCORES = range(2**17, 2**21)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding: Tensor | None,
    dropout: float,
    blocked: Tensor | None = None,
) -> Tensor:
    """Attend from `query` [B, Q, heads, K] to `key` [B, S, heads, K] and `value` [B, S, heads, V].

    `key_padding` [B, S] is True at keys to leave out, and `blocked` [Q, S] at pairs. Returns the
    heads joined, [B, Q, heads * V].
    """
    # In training the fused kernel is nearly as fast, and stores no scores.
    on_onednn = fast_dtype(query) is not None and not needs_grad(query, key, value)
    by_head = on_onednn and blocked is None and query.shape[1] * key.shape[1] in _ONEDNN_SCORES
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if by_head:
        with torch.autocast("cpu", enabled=False):  # in bfloat16, the conversions cost more
            heads = _attend_by_head(query.float(), key.float(), value.float(), key_padding, dropout)
    else:
        heads = _attend_fused(query, key, value, key_padding, dropout, blocked)
    return heads.transpose(1, 2).flatten(2)


def _attend_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding: Tensor | None,
    dropout: float,
    blocked: Tensor | None,
) -> Tensor:
    value_width = value.shape[-1]
    if value.is_cpu and value_width < key.shape[-1]:  # the CPU kernel needs equal widths
        value = F.pad(value, (0, key.shape[-1] - value_width))
    allowed = None if key_padding is None else ~key_padding[:, None, None]
    if blocked is not None:
        allowed = ~blocked if allowed is None else allowed & ~blocked
    return F.scaled_dot_product_attention(query, key, value, allowed, dropout)[..., :value_width]


def _attend_by_head(
    query: Tensor, key: Tensor, value: Tensor, key_padding: Tensor | None, dropout: float
) -> Tensor:
    """A head is two linear layers: the keys, with the padding as their bias, then the values."""
    query = query * query.shape[-1] ** -0.5
    biases = key.new_zeros(key.shape[0], key.shape[2])
    if key_padding is not None:
        biases.masked_fill_(key_padding, -torch.inf)
    heads = [
        linear(F.dropout(linear(queries, keys, bias).softmax(-1), dropout), values.T)
        for bias, *image in zip(biases, query, key, value.contiguous(), strict=True)
        for queries, keys, values in zip(*image, strict=True)
    ]
    return torch.stack(heads).unflatten(0, query.shape[:2])
