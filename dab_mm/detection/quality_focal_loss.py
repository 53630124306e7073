"""The quality focal loss (Li et al., arXiv 2006.04388), without a wait for the host."""

import torch
import torch.nn.functional as F
from mmdet.models import losses
from mmdet.models.losses.utils import weight_reduce_loss
from torch import Tensor

from dab_mm.registry import MODELS


def scores_by_class(labels: Tensor, scores: Tensor, num_classes: int) -> Tensor:
    """[N, C], with each of `scores` [N] in the column of its label. The background has none."""
    is_label = labels[:, None] == torch.arange(num_classes, device=labels.device)
    return is_label * scores[:, None]


@MODELS.register_module()
class QualityFocalLoss(losses.QualityFocalLoss):
    """MMDetection's, which picks out the positives with `nonzero`, as one formula for all."""

    def forward(
        self,
        pred: Tensor,
        target: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        avg_factor: float | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """`pred` is [N, C]. `target` is that too, or labels and their scores, both [N]."""
        if not isinstance(target, Tensor):
            target = scores_by_class(*target, pred.shape[1])
        target = target.type_as(pred)
        if self.activated:
            scores, errors = pred, F.binary_cross_entropy(pred, target, reduction="none")
        else:
            scores = pred.sigmoid()
            errors = F.binary_cross_entropy_with_logits(pred, target, reduction="none")
        loss = (errors * (target - scores).abs().pow(self.beta)).sum(1)
        reduction = reduction_override or self.reduction
        return self.loss_weight * weight_reduce_loss(loss, weight, reduction, avg_factor)
