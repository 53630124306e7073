"""The heads of Deformable DETR and DINO, whose layers MMDetection calls branches."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import mmdet.registry
from torch import Tensor, nn

from dab_mm.detection.anchor_heads import AnchorHead, apply_by_layer
from dab_mm.detection.anchors import FINE_LOGIT_EPS, refine
from dab_mm.errors import InputError
from dab_mm.layers import Linear
from dab_mm.registry import MODELS

FIRST_SIZE_LOGIT = -2.0  # before training, a point's box has about an eighth of the image's side


class BranchHead(AnchorHead):
    """A classifier and a box MLP for each decoder layer. Our detectors fill in the first three
    arguments.

    Args:
        num_layers: The number of decoder layers.
        shared: All branches are one classifier and one MLP.
        with_proposals: Have one more of each, the last, for the encoder's tokens.
        num_reg_fcs: The number of hidden layers in a box MLP.
        settings: `SetHead`'s arguments.
    """

    def __init__(
        self,
        num_layers: int = 6,
        shared: bool = True,
        with_proposals: bool = False,
        num_reg_fcs: int = 2,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.num_layers, self.shared = num_layers, shared
        count = num_layers + with_proposals
        self.cls_branches = self._branches(self.build_classifier, count)
        self.reg_branches = self._branches(partial(self._build_box_mlp, num_reg_fcs), count)
        if not with_proposals:
            nn.init.constant_(self.reg_branches[0][-1].bias[2:], FIRST_SIZE_LOGIT)

    @classmethod
    def require_in(cls, detector: nn.Module, config: Mapping[str, Any]) -> None:
        """Refuse a `config` of a head that is not of this class."""
        name = config.get("type")
        named = MODELS.get(name) or mmdet.registry.MODELS.get(name)
        if named is not None and not issubclass(named, cls):
            raise InputError(
                f"the bbox_head {name} doesn't fit {type(detector).__name__}, which takes "
                f"dab_mm.{cls.__name__} or a subclass of it"
            )

    def _branches(self, build: Callable[[], nn.Module], count: int) -> Any:
        return nn.ModuleList([build()] * count if self.shared else [build() for _ in range(count)])

    def _build_box_mlp(self, num_hidden_layers: int) -> nn.Sequential:
        mlp = nn.Sequential()
        for _ in range(num_hidden_layers):
            mlp.extend([Linear(self.embed_dims, self.embed_dims), nn.ReLU()])
        mlp.append(Linear(self.embed_dims, 4))
        for parameter in mlp[-1].parameters():
            nn.init.zeros_(parameter)
        return mlp

    @property
    def fc_reg(self) -> nn.Module:
        """The box MLP with which a decoder moves its anchors, or a list with one for each layer."""
        return self.reg_branches[0] if self.shared else self.reg_branches

    def forward(self, hidden_states: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        pred_logits = self._apply_branches(self.cls_branches, hidden_states)
        box_mlp = partial(self._apply_branches, self.reg_branches)
        return pred_logits, refine(references, box_mlp, hidden_states, FINE_LOGIT_EPS)

    def _apply_branches(self, branches: nn.ModuleList, hidden_states: Tensor) -> Tensor:
        if self.shared:
            return branches[0](hidden_states)
        return apply_by_layer(list(branches)[: self.num_layers], hidden_states)


@MODELS.register_module()
class DeformableDETRHead(BranchHead):
    """Deformable DETR's head. A proposal's first logit says whether it is any object at all."""

    class_agnostic_proposals = True


@MODELS.register_module()
class DINOHead(BranchHead):
    """DINO's head. Proposals are trained to name their classes."""
