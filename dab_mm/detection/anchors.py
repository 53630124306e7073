"""Anchors: normalised points (x, y) or boxes (cx, cy, w, h)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.layers import inverse_sigmoid
from torch import Tensor, nn

from dab_mm.layers import MLP
from dab_mm.weights import Weights

LOGIT_EPS = 1e-3  # DAB-DETR's authors'; MMDetection's decoder and transformers have the finer one
FINE_LOGIT_EPS = 1e-5


def refine(
    anchors: Tensor, box_mlp: Callable[[Tensor], Tensor], content: Tensor, eps: float = LOGIT_EPS
) -> Tensor:
    """Move `anchors` [..., 2 or 4] by what `box_mlp` makes of `content` [..., D].

    The offsets are added to the anchors' logits. The result is boxes [..., 4]: of a point,
    `box_mlp` predicts the size outright.
    """
    # In bfloat16 a coordinate would be off by several pixels.
    with torch.autocast(content.device.type, enabled=False):
        offsets = box_mlp(content.to(anchors.dtype))
    anchor_logits = inverse_sigmoid(anchors, eps)
    box_logits = offsets + F.pad(anchor_logits, (0, 4 - anchors.shape[-1]))
    return box_logits.sigmoid()


def build_box_mlp(embed_dims: int) -> MLP:
    """An MLP for `refine`, which before training leaves every anchor where it is."""
    mlp = MLP(embed_dims, embed_dims, embed_dims, 4)
    for parameter in mlp.layers[-1].parameters():
        nn.init.zeros_(parameter)
    return mlp


class FrozenCentreAnchors(nn.Module):
    """A table of anchor logits whose x and y are drawn uniformly and never change.

    The centres are a parameter of their own, so that weight decay doesn't move them either. In a
    state dict the table is one `weight`, as it is for anchors that are learned whole.
    """

    def __init__(self, num_anchors: int, query_dim: int) -> None:
        super().__init__()
        centres = inverse_sigmoid(torch.rand(num_anchors, 2), LOGIT_EPS)
        self.centres = nn.Parameter(centres, requires_grad=False)
        sizes = torch.randn(num_anchors, query_dim - 2)
        self.sizes = nn.Parameter(sizes, requires_grad=query_dim > 2)

    @property
    def weight(self) -> Tensor:
        return torch.cat([self.centres.detach(), self.sizes], 1)

    def _save_to_state_dict(self, destination: Weights, prefix: str, keep_vars: bool) -> None:
        table = self.weight if self.sizes.requires_grad else self._shared_table()
        destination[f"{prefix}weight"] = table.detach()

    def _shared_table(self) -> Tensor:
        """The table as a tensor of which both parameters are views.

        An averaged copy of a model is updated by writes to its state dict, which must reach the
        parameters. Those that train are kept apart, because fused optimisers can't step a view.
        """
        num_anchors, query_dim = self.weight.shape
        if self.centres.stride(0) != query_dim:
            self.centres.data, self.sizes.data = self.weight.tensor_split([2], 1)
        return self.centres.as_strided((num_anchors, query_dim), (query_dim, 1))

    def _load_from_state_dict(self, state_dict: Weights, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if (table := state_dict.pop(f"{prefix}weight", None)) is not None:
            state_dict[f"{prefix}centres"] = table[:, :2]
            state_dict[f"{prefix}sizes"] = table[:, 2:]
        super()._load_from_state_dict(state_dict, prefix, *rest)


def build_anchor_table(
    num_anchors: int, query_dim: int, frozen_centres: bool
) -> nn.Embedding | FrozenCentreAnchors:
    """A module whose `weight` [num_anchors, query_dim] holds the logits of the first anchors."""
    if frozen_centres:
        return FrozenCentreAnchors(num_anchors, query_dim)
    return nn.Embedding(num_anchors, query_dim)
