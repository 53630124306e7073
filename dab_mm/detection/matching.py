"""Hungarian matching for all layers and images of a batch at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dab_mm.errors import not_finite
from dab_mm.ops.transfer import upload

MatchCosts = Sequence[Callable[..., Tensor]]

MAX_COSTS_AT_ONCE = 2**24  # while it is computed, each takes about 60 bytes
# With so many queries, `dab_detr_finetune` trains on 10,000 boxes an image in 8 GB.
MAX_PLANNED_QUERIES = 5000


class Matches(NamedTuple):
    """N matched pairs for each layer, as indices [L, N]. `gt` counts through the whole batch."""

    layer: Tensor
    image: Tensor
    query: Tensor
    gt: Tensor


@torch.no_grad()
def match(
    pred_logits: Tensor,
    pred_corners: Tensor,
    samples: list[DetDataSample],
    match_costs: MatchCosts,
    matches_per_box: int = 1,
) -> Matches:
    """Match `pred_logits` [L, B, Q, C] and `pred_corners` [L, B, Q, 4], in pixels, to the samples'
    true boxes. `match_costs` are MMDetection's.

    Each box gets `matches_per_box` queries, or fewer if the image's boxes would need more than Q.
    """
    num_layers, _, num_queries, _ = pred_logits.shape
    gt_counts = [len(sample.gt_instances) for sample in samples]
    is_crowded = num_layers * num_queries * sum(gt_counts) > MAX_COSTS_AT_ONCE
    compute_costs = _costs_in_parts if is_crowded else _costs_at_once
    costs_by_image = compute_costs(pred_logits, pred_corners, samples, match_costs)

    matches, first_gt = [], 0
    for image, layer_costs in enumerate(costs_by_image):
        copies = max(1, min(matches_per_box, num_queries // max(1, gt_counts[image])))
        assignments = [_assign(cost, copies) for cost in layer_costs]
        query, gt = np.stack(assignments, 1)
        layer = np.indices(query.shape)[0]
        matches.append(np.stack([layer, np.full_like(query, image), query, gt + first_gt]))
        first_gt += gt_counts[image]
    return Matches(*upload(np.concatenate(matches, -1), pred_logits, torch.long))


def _assign(cost: np.ndarray, copies: int) -> tuple[np.ndarray, np.ndarray]:
    """The cheapest pairs of a query and a box in `cost` [Q, G], with `copies` of each box."""
    query, copy = linear_sum_assignment(cost.repeat(copies, 1) if copies > 1 else cost)
    return query, copy // copies


def _costs_at_once(
    logits: Tensor, corners: Tensor, samples: list[DetDataSample], match_costs: MatchCosts
) -> Iterator[Iterable[np.ndarray]]:
    """Each image's costs [L, Q, G], from one call of each term and one transfer for the batch."""
    num_layers, _, num_queries, _ = logits.shape
    image_costs = [
        _cost(logits[:, image].flatten(0, 1), corners[:, image].flatten(0, 1), sample, match_costs)
        for image, sample in enumerate(samples)
    ]
    batch_costs = _to_host(torch.cat(image_costs, 1), samples)
    ends = np.cumsum([cost.shape[1] for cost in image_costs])
    for cost in np.split(batch_costs, ends[:-1], 1):
        yield cost.reshape(num_layers, num_queries, cost.shape[1])


def _costs_in_parts(
    logits: Tensor, corners: Tensor, samples: list[DetDataSample], match_costs: MatchCosts
) -> Iterator[Iterable[np.ndarray]]:
    """The same, but only one layer's matrix exists at a time, filled a few queries at a time."""
    num_layers, batch_size, num_queries, _ = logits.shape

    def layer_cost(image: int, layer: int) -> np.ndarray:
        sample = samples[image]
        num_gts = len(sample.gt_instances)
        cost = np.empty((num_queries, num_gts), np.float64)  # SciPy would copy any other type
        rows_at_once = max(1, MAX_COSTS_AT_ONCE // max(1, num_gts))
        for first in range(0, num_queries, rows_at_once):
            rows = slice(first, first + rows_at_once)
            part = _cost(
                logits[layer, image, rows], corners[layer, image, rows], sample, match_costs
            )
            cost[rows] = _to_host(part, samples)
        return cost

    for image in range(batch_size):
        yield (layer_cost(image, layer) for layer in range(num_layers))


def _cost(
    logits: Tensor, corners: Tensor, sample: DetDataSample, match_costs: MatchCosts
) -> Tensor:
    """From `logits` [N, C] and `corners` [N, 4] to the sum of the weighted terms, [N, G]."""
    pred_instances = InstanceData(scores=logits, bboxes=corners)
    terms = [cost(pred_instances, sample.gt_instances, sample.metainfo) for cost in match_costs]
    return torch.stack(terms).sum(0)


def _to_host(costs: Tensor, samples: list[DetDataSample]) -> np.ndarray:
    array = costs.cpu().numpy()
    if not np.isfinite(array).all():
        raise not_finite(samples)
    return array
