"""What becomes of loaded weights that fit the model only in part."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from dab_mm.checkpoints.checkpoint import Checkpoint, misfit_error
from dab_mm.errors import some_of
from dab_mm.weights import shapes_of


@dataclass(frozen=True)
class LoadedWeights:
    source: str
    classes: tuple[str, ...] | None
    faults: list[str]  # a sentence for each way in which they don't fit

    def require_fit(self, dataset: Any) -> None:
        faults = list(self.faults)
        classes = tuple(getattr(dataset, "metainfo", {}).get("classes", ()))
        if self.classes and classes and self.classes != classes:
            faults.append(
                f"its classes are {some_of(self.classes)}; the data's, {some_of(classes)}"
            )
        if faults:
            raise misfit_error(self.source, faults)


def skip_replaced_backbone(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Don't download a pretrained backbone that the checkpoint is about to overwrite."""
    if (backbone := getattr(model, "backbone", None)) is not None:
        needed = shapes_of(backbone.state_dict(prefix="backbone."))
        given = shapes_of(checkpoint.weights)
        if all(given.get(name) == shape for name, shape in needed.items()):
            backbone.is_init = True
