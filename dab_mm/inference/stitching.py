"""Merging the detections of overlapping tiles and of the whole image.

Two views' boxes are one object's if they agree in the region that both views show. That holds for
an object of any size, however a seam cuts it. V counts views, N detections and G objects. Boxes
are (x1, y1, x2, y2).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dab_mm.inference.decoding import ScoredBoxes

EDGE_MARGIN = 1 / 64  # of a tile's side. A box that ends nearer to a seam may be cut by it
SMALL_SIDE = 2 / 3  # of a tile's side. Some tile shows most of an object that is no larger
MIN_IOU = 1 / 3  # of two boxes of one object, in the region that both views show
MIN_COVERED_SHARE = 0.7  # of a piece that lies in a larger box
MIN_SCORE_RATIO = 0.5  # a box that scores less than this share of another's doesn't overrule it

_OUTWARDS = np.array([-1, -1, 1, 1])  # with these signs, the outermost edge is the largest


class _Sightings(NamedTuple):
    boxes: np.ndarray  # [N, 4], in the image's pixels
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    views: np.ndarray  # [N], rising


def stitch(windows: np.ndarray, by_view: Sequence[ScoredBoxes]) -> tuple[ScoredBoxes, np.ndarray]:
    """Each object once, and the index [G] of its best sighting among all N detections.

    Args:
        windows: The corners [V, 4] of any tiles, and last those of the whole image.
        by_view: Each view's detections, in its own pixels.
    """
    if len(windows) == 1:
        return by_view[0], np.arange(len(by_view[0].scores))
    boxes, scores, labels = map(np.concatenate, zip(*by_view, strict=True))
    views = np.repeat(np.arange(len(windows)), [len(each.scores) for each in by_view])
    found = _Sightings(boxes + np.tile(windows[views, :2], 2), scores, labels, views)
    links, is_superseded = _compare_views(found, windows)
    return _fuse(found, windows, _Objects(_group(links, views)), is_superseded)


def _compare_views(found: _Sightings, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs [P, 2] that may be one object, the likeliest first, and for each detection [N]
    whether another view had a better look at its place.
    """
    boxes, scores, labels, views = found
    whole_view = len(windows) - 1
    is_small = (_sides(boxes) <= SMALL_SIDE * _sides(windows[0])).all(1)
    is_superseded = is_small & (views == whole_view)
    links, strengths = [], []
    for view, other_view in _overlapping_pairs(windows):
        region = _intersections(windows[view], windows[other_view])
        ours, theirs = (_reaching_into(region, found, v) for v in (view, other_view))
        our_parts, their_parts = (_intersections(boxes[each], region) for each in (ours, theirs))
        shared = _areas(_intersections(our_parts[:, None], their_parts))
        shared *= labels[ours, None] == labels[theirs]
        ious = shared / (_areas(our_parts)[:, None] + _areas(their_parts) - shared)
        rows, columns = (ious > MIN_IOU).nonzero()
        links.append(np.column_stack([ours[rows], theirs[columns]]))
        # Diagonal tiles share only a corner, which any large box fills, so their links come last.
        is_corner = (_sides(region) < _sides(windows[0])).all()
        strengths.append(ious[rows, columns] * scores[links[-1]].min(1) - is_corner)

        is_superseded[ours] |= _lie_in_larger_boxes(found, ours, theirs, shared)
        is_superseded[theirs] |= _lie_in_larger_boxes(found, theirs, ours, shared.T)
        for pieces, tile in (ours, other_view), (theirs, view):
            if tile != whole_view:  # it supersedes what it shows uncut
                is_superseded[pieces] |= ~_cut_edges(boxes[pieces], windows, tile).any(1)
    order = np.argsort(-np.concatenate(strengths), kind="stable")
    return np.concatenate(links)[order], is_superseded


def _lie_in_larger_boxes(
    found: _Sightings, pieces: np.ndarray, others: np.ndarray, shared: np.ndarray
) -> np.ndarray:
    """A mask [A] of the `pieces` [A], from the areas [A, B] that they share with `others` [B]."""
    areas = _areas(found.boxes[pieces, None])
    is_inside = shared > MIN_COVERED_SHARE * areas
    is_larger = _areas(found.boxes[others]) > areas
    is_credible = found.scores[others] >= MIN_SCORE_RATIO * found.scores[pieces, None]
    return (is_inside & is_larger & is_credible).any(1)


def _overlapping_pairs(windows: np.ndarray) -> Iterator[tuple[int, int]]:
    for view, window in enumerate(windows):
        later = _areas(_intersections(window, windows[view + 1 :])).nonzero()[0] + view + 1
        yield from ((view, other) for other in later.tolist())


def _reaching_into(region: np.ndarray, found: _Sightings, view: int) -> np.ndarray:
    """The indices of a view's detections that overlap `region`."""
    start, stop = found.views.searchsorted([view, view + 1])
    return start + _areas(_intersections(found.boxes[start:stop], region)).nonzero()[0]


def _group(links: np.ndarray, views: np.ndarray) -> np.ndarray:
    """A number [N] that the detections of one object share.

    What one view tells apart stays apart, so a crowd is not chained into one object.
    """
    groups = list(range(len(views)))
    members = [{view: index} for index, view in enumerate(views.tolist())]
    for first, second in links.tolist():
        kept, joining = groups[first], groups[second]
        if len(members[kept]) < len(members[joining]):
            kept, joining = joining, kept
        if members[kept].keys().isdisjoint(members[joining]):
            members[kept] |= members[joining]
            for index in members[joining].values():
                groups[index] = kept
    return np.array(groups, int)


class _Objects:
    """Reduces values [N, ...] of the detections to values [G, ...] of their objects."""

    def __init__(self, groups: np.ndarray) -> None:
        self._order = groups.argsort()
        _, self._starts = np.unique(groups[self._order], return_index=True)
        _, self.of_detections = np.unique(groups, return_inverse=True)

    def any(self, mask: np.ndarray) -> np.ndarray:
        return self._reduce(np.logical_or, mask)

    def max(self, values: np.ndarray, where: np.ndarray) -> np.ndarray:
        return self._reduce(np.maximum, np.where(where, values, -np.inf))

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = self._reduce(np.add, weights)
        return self._reduce(np.add, values * weights) / np.where(totals, totals, 1)

    def argmax(self, values: np.ndarray) -> np.ndarray:
        return np.lexsort([-values, self.of_detections])[self._starts]

    def _reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return operation.reduceat(values[self._order], self._starts)


def _fuse(
    found: _Sightings, windows: np.ndarray, objects: _Objects, is_superseded: np.ndarray
) -> tuple[ScoredBoxes, np.ndarray]:
    """An object's box is the mean of those that tiles show uncut, or else the hull of its pieces.

    The whole image's box is coarser, and supplies only what the tiles didn't recognise.
    """
    boxes, scores, labels, views = found
    in_tile = views < len(windows) - 1
    is_cut = _cut_edges(boxes, windows, views)

    best_scores = objects.max(scores, in_tile)
    is_credible = scores >= MIN_SCORE_RATIO * best_scores[objects.of_detections]
    is_uncut = in_tile & is_credible & ~is_cut.any(1)
    has_uncut = objects.any(is_uncut)
    uncut_boxes = objects.mean(boxes, (is_uncut * scores.clip(1e-9))[:, None])

    edges = boxes * _OUTWARDS
    hulls = objects.max(edges, in_tile[:, None])
    true_edges = objects.max(edges, in_tile[:, None] & ~is_cut)
    is_open = true_edges + _margins(windows) <= hulls  # no piece shows where the object ends
    piece_scores = objects.mean(scores, in_tile * _areas(boxes).clip(1e-9))

    coarse_edges = objects.max(edges, ~in_tile[:, None])
    coarse_scores = objects.max(scores, ~in_tile & ~is_superseded)
    only_coarse = piece_scores <= MIN_SCORE_RATIO * coarse_scores
    hulls = np.where(is_open, np.maximum(hulls, coarse_edges), hulls)
    joined_boxes = np.where(only_coarse[:, None], coarse_edges, hulls) * _OUTWARDS
    joined_scores = np.where(only_coarse, coarse_scores, piece_scores)

    fused_boxes = np.where(has_uncut[:, None], uncut_boxes, joined_boxes).astype(np.float32)
    fused_scores = np.where(has_uncut, best_scores, joined_scores).astype(np.float32)
    sources = objects.argmax(in_tile * scores * _areas(boxes))
    kept = (has_uncut | ~is_open.any(1) | objects.any(~is_superseded)).nonzero()[0]
    kept = kept[np.argsort(-fused_scores[kept], kind="stable")]
    return ScoredBoxes(fused_boxes, fused_scores, labels[sources]).select(kept), sources[kept]


def _cut_edges(boxes: np.ndarray, windows: np.ndarray, views: np.ndarray | int) -> np.ndarray:
    """Which edges [N, 4] lie at or beyond a seam of their `views`. The image's border is none."""
    is_seam = windows[views] != windows[-1]
    return is_seam & ((windows[views] - boxes) * _OUTWARDS < _margins(windows))


def _margins(windows: np.ndarray) -> np.ndarray:
    return EDGE_MARGIN * np.tile(_sides(windows[0]), 2)


def _intersections(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.minimum(boxes * _OUTWARDS, others * _OUTWARDS) * _OUTWARDS


def _sides(boxes: np.ndarray) -> np.ndarray:
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0)


def _areas(boxes: np.ndarray) -> np.ndarray:
    sides = _sides(boxes)
    return sides[..., 0] * sides[..., 1]
