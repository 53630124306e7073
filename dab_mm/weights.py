"""Whether a set of weights fits a model."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from dab_mm.errors import some_of

Weights = dict[str, Tensor]
Shapes = Mapping[str, Sequence[int]]


def shapes_of(weights: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """The shape of each tensor, by name."""
    # Batch norm's step counter is absent from many files, and changes no output.
    return {
        name: list(tensor.shape)
        for name, tensor in weights.items()
        if not name.endswith("num_batches_tracked")
    }


def misfits(model: nn.Module, given: Shapes) -> list[str]:
    """A sentence for each way in which tensors of the `given` shapes don't fit `model`."""
    wanted = shapes_of(model.state_dict())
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
