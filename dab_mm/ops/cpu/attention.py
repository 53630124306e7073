"""Attention on our kernel."""

from torch import Tensor

from dab_mm.ops.cpu import attention_kernel, support


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding: Tensor | None,
    dropout: float,
    attn_mask: Tensor | None = None,
) -> Tensor:
    if not support.USE_OWN_PRODUCT or not support.compute_dtype(query) or dropout >= 1:
        return NotImplemented
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if not attention_kernel.supports(query, key, value):
        return NotImplemented
    heads = attention_kernel.attend(query, key, value, key_padding, dropout, attn_mask)
    return heads.to(value.dtype).transpose(1, 2).flatten(2)
