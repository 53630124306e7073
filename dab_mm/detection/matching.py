"""Hungarian matching for all layers and images of a batch at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dab_mm.errors import not_finite
from dab_mm.ops.transfer import upload


class Matches(NamedTuple):
    """N matched pairs for each layer, as indices [L, N]. `gt` counts through the whole batch."""

    layer: Tensor
    image: Tensor
    query: Tensor
    gt: Tensor


@torch.no_grad()
def match(
    logits: Tensor,
    pred_corners: Tensor,
    samples: list[DetDataSample],
    match_costs: Sequence[Callable[..., Tensor]],
) -> Matches:
    """Match `logits` [L, B, Q, C] and pixel corners [L, B, Q, 4] to the samples' true boxes.

    `match_costs` are MMDetection's. Each sees all layers' queries of an image in one call, and
    the batch's costs go to the host in one transfer.
    """
    num_layers, _, num_queries, _ = logits.shape
    image_costs = []
    for image, sample in enumerate(samples):
        pred = InstanceData(
            scores=logits[:, image].flatten(0, 1), bboxes=pred_corners[:, image].flatten(0, 1)
        )
        terms = [cost(pred, sample.gt_instances, sample.metainfo) for cost in match_costs]
        image_costs.append(torch.stack(terms).sum(0))
    costs = torch.cat(image_costs, 1).cpu().numpy()
    if not np.isfinite(costs).all():
        raise not_finite(samples)

    pairs, first_gt = [], 0
    for image, sample in enumerate(samples):
        num_gt = len(sample.gt_instances)
        image_cost = costs[:, first_gt : first_gt + num_gt].reshape(num_layers, num_queries, num_gt)
        query, gt = np.stack([linear_sum_assignment(cost) for cost in image_cost], 1)
        layer = np.indices(query.shape)[0]
        pairs.append(np.stack([layer, np.full_like(query, image), query, gt + first_gt]))
        first_gt += num_gt
    return Matches(*upload(np.concatenate(pairs, -1), logits, torch.long))
