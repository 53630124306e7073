"""Multi-head attention on projected queries, keys and values."""

import torch.nn.functional as F
from torch import Tensor


def attend(
    query: Tensor, key: Tensor, value: Tensor, key_padding: Tensor | None, dropout: float
) -> Tensor:
    """Attend from `query` [B, Q, heads, K] to `key` [B, S, heads, K] and `value` [B, S, heads, V].

    `key_padding` [B, S] is True at keys to leave out. Returns the heads joined, [B, Q, heads * V].
    """
    value_width = value.shape[-1]
    if value.device.type == "cpu" and value_width < key.shape[-1]:
        # The fused CPU kernel, which never stores the scores, needs equal widths.
        value = F.pad(value, (0, key.shape[-1] - value_width))
    attended = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=None if key_padding is None else ~key_padding[:, None, None],
        dropout_p=dropout,
    )
    return attended[..., :value_width].transpose(1, 2).flatten(2)
