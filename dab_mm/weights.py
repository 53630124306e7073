"""Whether a set of weights fits a model."""

from collections.abc import Mapping, Sequence
from logging import WARNING

from mmengine.logging import print_log
from torch import Tensor, nn

from dab_mm.errors import some_of

Weights = dict[str, Tensor]
Shapes = Mapping[str, Sequence[int]]

UNUSED_CLASSES = "unused_classes"  # a tensor that our `DETRHead` may have, and MMDetection's lacks


def shapes_of(weights: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """The shape of each tensor, by name."""
    # Batch norm's step counter is absent from many files, and changes no output.
    return {
        name: list(tensor.shape)
        for name, tensor in weights.items()
        if not name.endswith("num_batches_tracked")
    }


def misfits(model: nn.Module, given: Shapes) -> list[str]:
    """A sentence for each way in which tensors of the `given` shapes don't fit `model`.

    A DETR runs without its `UNUSED_CLASSES`. If the model has no place for them, that is logged.
    """
    wanted, given = shapes_of(model.state_dict()), dict(given)
    for name in [name for name in wanted.keys() ^ given.keys() if name.endswith(UNUSED_CLASSES)]:
        wanted.pop(name, None)
        if given.pop(name, None):
            _warn_of_unused_classes()
    faults = {
        "tensors of another shape": [
            f"{name} ({given[name]} in the file, {shape} in the model)"
            for name, shape in wanted.items()
            if given.get(name, shape) != shape
        ],
        "tensors that the file lacks": [name for name in wanted if name not in given],
        "tensors that the model lacks": [name for name in given if name not in wanted],
    }
    return [f"{kind}: {some_of(names)}" for kind, names in faults.items() if names]


def _warn_of_unused_classes() -> None:
    message = (
        "This model has no place for the checkpoint's unused classes, which dab_mm.DETRHead counts "
        'as "no object". Its scores are higher wherever one of those classes had a share.'
    )
    print_log(message, "current", WARNING)
