"""Hungarian matching for all layers and images of a batch at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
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


class ToMatch(NamedTuple):
    """Predictions, and the samples whose true boxes they are matched to."""

    logits: Tensor  # [L, B, Q, C]
    corners: Tensor  # [L, B, Q, 4], in pixels
    samples: list[DetDataSample]


@torch.no_grad()
def match(
    tasks: Sequence[ToMatch], match_costs: MatchCosts, matches_per_box: int = 1
) -> list[Matches]:
    """Solve each of the `tasks`, after one transfer for all. `match_costs` are MMDetection's.

    Each box gets `matches_per_box` queries, or fewer if the image's boxes would need more than Q.
    """
    costs: Iterator[Iterable[np.ndarray]]
    if sum(map(_num_costs, tasks)) > MAX_COSTS_AT_ONCE:
        costs = chain.from_iterable(_costs_in_parts(*task, match_costs) for task in tasks)
    else:
        costs = _costs_at_once(tasks, match_costs)
    return [_solve(task, islice(costs, len(task.samples)), matches_per_box) for task in tasks]


def _num_costs(task: ToMatch) -> int:
    num_layers, _, num_queries, _ = task.logits.shape
    return num_layers * num_queries * sum(len(sample.gt_instances) for sample in task.samples)


def _solve(
    task: ToMatch, costs_by_image: Iterable[Iterable[np.ndarray]], matches_per_box: int
) -> Matches:
    num_queries = task.logits.shape[2]
    gt_counts = [len(sample.gt_instances) for sample in task.samples]
    matches, first_gt = [], 0
    for image, layer_costs in enumerate(costs_by_image):
        copies = max(1, min(matches_per_box, num_queries // max(1, gt_counts[image])))
        assignments = [_assign(cost, copies) for cost in layer_costs]
        query, gt = np.stack(assignments, 1)
        layer = np.indices(query.shape)[0]
        matches.append(np.stack([layer, np.full_like(query, image), query, gt + first_gt]))
        first_gt += gt_counts[image]
    return Matches(*upload(np.concatenate(matches, -1), task.logits, torch.long))


def _assign(cost: np.ndarray, copies: int) -> tuple[np.ndarray, np.ndarray]:
    """The cheapest pairs of a query and a box in `cost` [Q, G], with `copies` of each box."""
    query, copy = linear_sum_assignment(cost.repeat(copies, 1) if copies > 1 else cost)
    return query, copy // copies


def _costs_at_once(
    tasks: Sequence[ToMatch], match_costs: MatchCosts
) -> Iterator[Iterable[np.ndarray]]:
    """Each task's and image's costs [L, Q, G], from one call of each term, and one transfer."""
    costs = []
    for logits, corners, samples in tasks:
        num_layers, _, num_queries, _ = logits.shape
        for image, sample in enumerate(samples):
            predicted = logits[:, image].flatten(0, 1), corners[:, image].flatten(0, 1)
            cost = _cost(*predicted, sample, match_costs)
            costs.append(cost.unflatten(0, (num_layers, num_queries)))
    joined = _to_host(torch.cat([cost.flatten() for cost in costs]), tasks[0].samples)
    ends = np.cumsum([cost.numel() for cost in costs])
    for part, cost in zip(np.split(joined, ends[:-1]), costs, strict=True):
        yield part.reshape(cost.shape)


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
