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

MAX_COSTS_AT_ONCE = 2**24  # on the way, each takes about 60 bytes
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
    logits: Tensor,
    pred_corners: Tensor,
    samples: list[DetDataSample],
    match_costs: MatchCosts,
) -> Matches:
    """Match `logits` [L, B, Q, C] and pixel corners [L, B, Q, 4] to the samples' true boxes.

    `match_costs` are MMDetection's.
    """
    num_layers, _, num_queries, _ = logits.shape
    gt_counts = [len(sample.gt_instances) for sample in samples]
    crowded = num_layers * num_queries * sum(gt_counts) > MAX_COSTS_AT_ONCE
    costs_by_image = _costs_in_parts if crowded else _costs_at_once

    pairs, first_gt = [], 0
    for image, costs in enumerate(costs_by_image(logits, pred_corners, samples, match_costs)):
        query, gt = np.stack(list(map(linear_sum_assignment, costs)), 1)
        layer = np.indices(query.shape)[0]
        pairs.append(np.stack([layer, np.full_like(query, image), query, gt + first_gt]))
        first_gt += gt_counts[image]
    return Matches(*upload(np.concatenate(pairs, -1), logits, torch.long))


def _costs_at_once(
    logits: Tensor, corners: Tensor, samples: list[DetDataSample], match_costs: MatchCosts
) -> Iterator[Iterable[np.ndarray]]:
    """Each image's costs [L, Q, G], from one call of each term and one transfer for the batch."""
    image_costs = [
        _cost(logits[:, image].flatten(0, 1), corners[:, image].flatten(0, 1), sample, match_costs)
        for image, sample in enumerate(samples)
    ]
    costs = _on_host(torch.cat(image_costs, 1), samples)
    ends = np.cumsum([cost.shape[1] for cost in image_costs])
    for cost in np.split(costs, ends[:-1], 1):
        yield cost.reshape(len(logits), logits.shape[2], cost.shape[1])


def _costs_in_parts(
    logits: Tensor, corners: Tensor, samples: list[DetDataSample], match_costs: MatchCosts
) -> Iterator[Iterable[np.ndarray]]:
    """The same, but only one layer's matrix exists at a time, filled a few queries at a time."""

    def layer_cost(image: int, layer: int) -> np.ndarray:
        sample = samples[image]
        cost = np.empty((logits.shape[2], len(sample.gt_instances)))  # float64, or SciPy copies it
        step = max(1, MAX_COSTS_AT_ONCE // max(1, cost.shape[1]))
        for first in range(0, len(cost), step):
            rows = slice(first, first + step)
            part = _cost(
                logits[layer, image, rows], corners[layer, image, rows], sample, match_costs
            )
            cost[rows] = _on_host(part, samples)
        return cost

    for image in range(len(samples)):
        yield (layer_cost(image, layer) for layer in range(len(logits)))


def _cost(
    logits: Tensor, corners: Tensor, sample: DetDataSample, match_costs: MatchCosts
) -> Tensor:
    pred = InstanceData(scores=logits, bboxes=corners)
    terms = [cost(pred, sample.gt_instances, sample.metainfo) for cost in match_costs]
    return torch.stack(terms).sum(0)


def _on_host(costs: Tensor, samples: list[DetDataSample]) -> np.ndarray:
    array = costs.cpu().numpy()
    if not np.isfinite(array).all():
        raise not_finite(samples)
    return array
