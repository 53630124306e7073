"""The heads that predict each box as an offset from its anchor."""

from functools import partial
from typing import Any, ClassVar

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from dab_mm.detection.anchors import FINE_LOGIT_EPS, build_box_mlp, refine
from dab_mm.detection.denoising import NoisyQueries
from dab_mm.detection.heads import SetHead
from dab_mm.detection.loss import Predictions
from dab_mm.detection.queries import NO_OBJECT_LOGIT, Proposals
from dab_mm.layers import FFN, Linear
from dab_mm.registry import MODELS


class AnchorHead(SetHead):
    """A head whose inputs are `hidden_states` [L, B, Q, D] and their anchors, `references`
    [L, B, Q, 2 or 4]. A subclass's `forward` gives logits [L, B, Q, C] and boxes [L, B, Q, 4].

    The inputs may be those of only the decoder's last L layers.
    """

    class_agnostic_proposals: ClassVar[bool] = False

    def loss(
        self,
        hidden_states: Tensor,
        references: Tensor,
        batch_data_samples: list[DetDataSample],
        proposals: Proposals | None = None,
        noisy: NoisyQueries | None = None,
    ) -> dict[str, Tensor]:
        """The queries' losses, with those of `proposals` under ``enc_``.

        If the first queries are the `noisy` ones, their losses are under ``dn_``.
        """
        samples = batch_data_samples
        num_noisy = 0 if noisy is None else noisy.content.shape[1]
        pred_logits, pred_boxes = self(hidden_states, references)
        logits, boxes = pred_logits[:, :, num_noisy:], pred_boxes[:, :, num_noisy:]
        predictions = {"": Predictions(logits, boxes, samples)}
        if proposals is not None:
            truth = _without_classes(samples) if self.class_agnostic_proposals else samples
            predictions["enc_"] = Predictions(proposals.logits[None], proposals.boxes[None], truth)
        if noisy is not None:
            logits, boxes = pred_logits[:, :, :num_noisy], pred_boxes[:, :, :num_noisy]
            logits = logits.masked_fill(noisy.padding[..., None], NO_OBJECT_LOGIT)
            predictions["dn_"] = Predictions(logits, boxes, samples, noisy.pairs)
        return self.losses_of(predictions)

    def predict(
        self,
        hidden_states: Tensor,
        references: Tensor,
        batch_data_samples: list[DetDataSample],
        rescale: bool = True,
    ) -> list[InstanceData]:
        pred_logits, pred_boxes = self(hidden_states[-1:], references[-1:])
        return self.predict_by_feat(pred_logits, pred_boxes, batch_data_samples, rescale)


def _without_classes(samples: list[DetDataSample]) -> list[DetDataSample]:
    """Copies in which every true box has the first label."""
    copies = []
    for sample in samples:
        truth = sample.gt_instances
        instances = InstanceData(bboxes=truth.bboxes, labels=torch.zeros_like(truth.labels))
        copies.append(sample.new(gt_instances=instances))
    return copies


@MODELS.register_module()
class DABDETRHead(AnchorHead):
    """DAB-DETR's head. The decoder moves its anchors with this head's box MLP, `fc_reg`.

    Args:
        bbox_embed_diff_each_layer: Give each decoder layer a box MLP of its own.
        class_embed_diff_each_layer: Give each decoder layer a classifier of its own.
        num_layers: The number of those layers. Our detectors fill it in.
        settings: `SetHead`'s arguments.
    """

    def __init__(
        self,
        bbox_embed_diff_each_layer: bool = False,
        class_embed_diff_each_layer: bool = False,
        num_layers: int = 6,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.fc_cls: nn.Module
        self.fc_reg: nn.Module
        if class_embed_diff_each_layer:
            self.fc_cls = nn.ModuleList(self.build_classifier() for _ in range(num_layers))
        else:
            self.fc_cls = self.build_classifier()
        if bbox_embed_diff_each_layer:
            self.fc_reg = nn.ModuleList(build_box_mlp(self.embed_dims) for _ in range(num_layers))
        else:
            self.fc_reg = build_box_mlp(self.embed_dims)

    def forward(self, hidden_states: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        pred_logits = apply_by_layer(self.fc_cls, hidden_states)
        pred_boxes = refine(references, partial(apply_by_layer, self.fc_reg), hidden_states)
        return pred_logits, pred_boxes


def apply_by_layer(module: nn.Module | list[nn.Module], hidden_states: Tensor) -> Tensor:
    """`module` is shared by all layers, or is a list with an entry for each."""
    if not isinstance(module, nn.ModuleList | list):
        return module(hidden_states)
    last_modules = list(module)[-len(hidden_states) :]
    layers = zip(last_modules, hidden_states, strict=True)
    return torch.stack([layer_module(hidden) for layer_module, hidden in layers])


@MODELS.register_module()
class ConditionalDETRHead(AnchorHead):
    """Conditional DETR's head. Its box MLP has the names that MMDetection gives it there."""

    def __init__(self, num_reg_fcs: int = 2, **settings: Any) -> None:
        super().__init__(**settings)
        self.fc_cls = self.build_classifier()
        self.reg_ffn = FFN(self.embed_dims, self.embed_dims, num_reg_fcs, add_identity=False)
        self.fc_reg = Linear(self.embed_dims, 4)
        for parameter in self.fc_reg.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden_states: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        pred_logits = self.fc_cls(hidden_states)
        pred_boxes = refine(references, self._box_mlp, hidden_states, FINE_LOGIT_EPS)
        return pred_logits, pred_boxes

    def _box_mlp(self, hidden_states: Tensor) -> Tensor:
        return self.fc_reg(self.reg_ffn(hidden_states).relu())
