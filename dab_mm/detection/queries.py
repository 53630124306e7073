"""What a detector with anchors hands to its decoder and its head."""

from typing import NamedTuple

from torch import Tensor

NO_OBJECT_LOGIT = -30.0  # a prediction with this logit adds nothing to a loss


class Proposals(NamedTuple):
    """The encoder's own predictions, from which the first anchors can be taken."""

    logits: Tensor  # [B, N, C]
    boxes: Tensor  # [B, N, 4]


class Queries(NamedTuple):
    """The inputs of the decoder's first layer."""

    content: Tensor  # [B, Q, D]
    anchors: Tensor  # [B, Q, query_dim]
    proposals: Proposals | None = None
