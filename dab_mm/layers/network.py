"""What every whole model shares: precision, initialisation, and no predicting by random weights."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn

from dab_mm.compat.openmp import keep_teams_whole
from dab_mm.errors import InputError
from dab_mm.layers.deformable_attention import MultiScaleDeformableAttention
from dab_mm.ops.backends import cpu_suits_bfloat16
from dab_mm.weights import Weights, misfits, shapes_of

PRECISIONS = ("fp32", "bf16")


class Network(BaseModel):
    """With `precision="bf16"` it runs under autocast. Weights, boxes and losses stay in float32."""

    def __init__(self, precision: str, **base_settings: Any) -> None:
        super().__init__(**base_settings)
        keep_teams_whole()
        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, not {precision!r}")
        self.precision = precision
        self._unchecked_shapes: dict[str, list[int]] | None = None

    def in_precision(self, inputs: Tensor) -> AbstractContextManager:
        if self.precision == "fp32" or (inputs.is_cpu and not cpu_suits_bfloat16()):
            return nullcontext()
        return torch.autocast(inputs.device.type, torch.bfloat16)

    def accept_loaded_weights(self) -> None:
        """Training may start from weights that fit in part."""
        self._unchecked_shapes = None

    def check_loaded_weights(self) -> None:
        """MMDetection's loaders only log a misfit."""
        if self._unchecked_shapes is not None:
            if faults := misfits(self, self._unchecked_shapes):
                raise InputError(f"the loaded weights don't fit the model: {'; '.join(faults)}")
            self._unchecked_shapes = None

    def _load_from_state_dict(self, state_dict: Weights, prefix: str, *rest: Any) -> None:
        loaded = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items()}
        self._unchecked_shapes = (self._unchecked_shapes or {}) | shapes_of(loaded)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def xavier_matrices(*modules: nn.Module) -> None:
    """The transformers' initialisation, which deformable attention then replaces with its own."""
    for module in modules:
        for parameter in module.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        for part in module.modules():
            if isinstance(part, MultiScaleDeformableAttention):
                part.reset_parameters()
