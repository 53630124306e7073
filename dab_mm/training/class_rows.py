"""Carrying a checkpoint's classifiers over to other classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dab_mm.checkpoints.checkpoint import Checkpoint
from dab_mm.checkpoints.foreign import is_objectness
from dab_mm.data.names import match_classes
from dab_mm.detection import DETRHead
from dab_mm.errors import some_of

Origins = Mapping[str, Mapping[str, float]]  # for a new class, the shares of old ones in it
Mixes = dict[int, dict[int, float]]  # the same, by label

# The tensors that have a row for each class, in our heads and in MMDetection's.
_BY_CLASS = re.compile(
    r"(fc_cls|cls_branches|label_embedding|heatmap\.output)(\.\d+)?\.(weight|bias)$"
)
_UNUSED = "bbox_head.unused_classes"
_FIRST_ROW: Mixes = {0: {0: 1.0}}


def with_classes(
    checkpoint: Checkpoint, model: nn.Module, classes: Sequence[str], origins: Origins
) -> tuple[Checkpoint, str]:
    """The checkpoint with a row for each of `classes`, and a sentence on where they come from.

    A class keeps the row of its name. A new one gets a mix of the rows of its `origins`, or else
    the row that `model` was initialised with.
    """
    old_classes = checkpoint.classes or ()
    mixes = _mixes(old_classes, classes, origins)
    initial, weights = model.state_dict(), dict(checkpoint.weights)
    has_own_ranker = getattr(model, "with_box_refine", False)  # else all branches are one
    for name, rows in checkpoint.weights.items():
        if name in initial and _BY_CLASS.search(name):
            num_other_rows = len(rows) - len(old_classes)  # a softmax has one for "no object"
            if initial[name].shape == (len(classes) + num_other_rows, *rows.shape[1:]):
                own_mixes = _FIRST_ROW if has_own_ranker and is_objectness(name, weights) else mixes
                weights[name] = _mixed_rows(rows, initial[name], own_mixes, num_other_rows)
    if isinstance(getattr(model, "bbox_head", None), DETRHead) and _has_detr_head(checkpoint):
        weights[_UNUSED] = _unused_rows(checkpoint, mixes)
    carried = replace(checkpoint, weights=weights, classes=tuple(classes))
    return carried, _describe(old_classes, classes, mixes)


def _mixes(old_classes: Sequence[str], classes: Sequence[str], origins: Origins) -> Mixes:
    kept = match_classes(dict(enumerate(classes)), dict(enumerate(old_classes)))
    old_labels = {name: label for label, name in enumerate(old_classes)}
    mixes = {}
    for label, name in enumerate(classes):
        if label in kept:
            mixes[label] = {kept[label]: 1.0}
        elif name in origins and origins[name].keys() <= old_labels.keys():
            mixes[label] = {old_labels[old]: share for old, share in origins[name].items()}
        elif len(classes) == len(old_classes) and label not in kept.values():  # it was renamed
            mixes[label] = {label: 1.0}
    return mixes


def _mixed_rows(rows: Tensor, initial: Tensor, mixes: Mixes, num_other_rows: int) -> Tensor:
    mixed = initial.to(rows, copy=True)
    for label, mix in mixes.items():
        mixed[label] = sum(share * rows[old] for old, share in mix.items())
    mixed[len(mixed) - num_other_rows :] = rows[len(rows) - num_other_rows :]
    return mixed


def _has_detr_head(checkpoint: Checkpoint) -> bool:
    bias = checkpoint.weights.get("bbox_head.fc_cls.bias", ())
    return len(bias) == len(checkpoint.classes or ()) + 1


def _unused_rows(checkpoint: Checkpoint, mixes: Mixes) -> Tensor:
    """Without its row in the softmax, an object of a dropped class would get one of the others."""
    weights = checkpoint.weights
    rows = torch.column_stack([weights[f"bbox_head.fc_cls.{x}"][:-1] for x in ("weight", "bias")])
    used = {old for mix in mixes.values() for old in mix}
    dropped = rows[[label for label in range(len(rows)) if label not in used]]
    return torch.cat([weights.get(_UNUSED, rows[:0]), dropped])


def _describe(old_classes: Sequence[str], classes: Sequence[str], mixes: Mixes) -> str:
    sources = {label: [old_classes[old] for old in mix] for label, mix in mixes.items()}
    kept = [name for label, name in enumerate(classes) if sources.get(label) == [name]]
    seeded = [
        f"{classes[label]} from {' + '.join(names)}"
        for label, names in sources.items()
        if classes[label] not in kept
    ]
    fresh = [name for label, name in enumerate(classes) if label not in mixes]
    kinds = {"Classes kept": kept, "New, from known ones": seeded, "New, from nothing": fresh}
    return " ".join(f"{kind}: {some_of(names, 20)}." for kind, names in kinds.items() if names)
