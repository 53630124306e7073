"""What the detectors share: the trunk, the padding mask and MMDetection's three modes."""

from abc import abstractmethod
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmdet.models.detectors import BaseDetector
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from dab_mm.errors import InputError
from dab_mm.layers import ImageTokens
from dab_mm.registry import PartConfig, build_part
from dab_mm.weights import Weights, misfits, shapes_of

PRECISIONS = ("fp32", "bf16")


class TransformerDetector(BaseDetector):
    """Backbone, neck, encoder, decoder and head, each built from its config.

    With `precision="bf16"` the network runs under autocast. Weights, anchors, outputs and losses
    stay in float32.
    """

    default_encoder: ClassVar[str]
    default_decoder: ClassVar[str]

    def __init__(
        self,
        backbone: PartConfig,
        encoder: PartConfig,
        decoder: PartConfig,
        bbox_head: PartConfig,
        positional_encoding: PartConfig,
        neck: PartConfig | None = None,
        precision: str = "fp32",
        train_cfg: PartConfig | None = None,
        test_cfg: PartConfig | None = None,
        data_preprocessor: PartConfig | None = None,
        init_cfg: PartConfig | None = None,
    ) -> None:
        super().__init__(data_preprocessor=data_preprocessor, init_cfg=init_cfg)
        if precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, not {precision!r}")
        self.precision = precision
        self.train_cfg, self.test_cfg = train_cfg, test_cfg
        self.backbone = build_part(backbone)
        self.neck = build_part(neck) if neck else None
        self.positional_encoding = build_part(positional_encoding, type="SinePositionalEncoding")
        self.encoder = build_part(encoder, type=self.default_encoder)
        self.decoder = build_part(decoder, type=self.default_decoder)
        self.bbox_head = build_part(bbox_head, train_cfg=train_cfg, test_cfg=test_cfg)
        for parameter in (*self.encoder.parameters(), *self.decoder.parameters()):
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        self._unchecked_shapes: dict[str, list[int]] | None = None

    @abstractmethod
    def decode(self, memory: ImageTokens) -> tuple[Tensor, ...]:
        """Run the queries through the decoder, and return the head's inputs."""

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.backbone(images)
        return self.neck(features) if self.neck else features

    def encode(self, images: Tensor, padding: Tensor | None) -> ImageTokens:
        """Encode `images` [B, 3, H, W], whose `padding` [B, H, W] is True outside each image."""
        features = self.extract_feat(images)[-1].to(images.dtype)
        size = features.shape[-2:]
        if padding is None:
            mask = features.new_zeros((1, *size), dtype=torch.bool)
        else:
            mask = F.interpolate(padding[:, None].float(), size)[:, 0].bool()
        tokens = ImageTokens(
            content=features.flatten(2).transpose(1, 2),
            position=self.positional_encoding(mask).to(images.dtype).flatten(2).transpose(1, 2),
            padding=None if padding is None else mask.flatten(1),
        )
        return self.encoder(tokens)

    def _head_inputs(self, images: Tensor, samples: list[DetDataSample] | None) -> tuple:
        in_bfloat16 = self.precision == "bf16"
        with torch.autocast(images.device.type, torch.bfloat16) if in_bfloat16 else nullcontext():
            return self.decode(self.encode(images, padding_mask(images, samples)))

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Every layer's class logits [L, B, Q, C] and normalised (cx, cy, w, h) [L, B, Q, 4]."""
        return self.bbox_head(*self._head_inputs(batch_inputs, batch_data_samples))

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        self._unchecked_shapes = None  # training may start from weights that fit in part
        head_inputs = self._head_inputs(batch_inputs, batch_data_samples)
        return self.bbox_head.loss(*head_inputs, batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        self._check_loaded_weights()
        head_inputs = self._head_inputs(batch_inputs, batch_data_samples)
        detections = self.bbox_head.predict(*head_inputs, batch_data_samples, rescale=rescale)
        return self.add_pred_to_datasample(batch_data_samples, detections)

    def _load_from_state_dict(self, state_dict: Weights, prefix: str, *rest: Any) -> None:
        loaded = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items()}
        known = self._unchecked_shapes or {}
        self._unchecked_shapes = known | shapes_of(loaded)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_loaded_weights(self) -> None:
        """MMDetection's loaders only log a misfit. Refuse to predict with random weights."""
        if self._unchecked_shapes is not None:
            if faults := misfits(self, self._unchecked_shapes):
                raise InputError(f"the loaded weights don't fit the model: {'; '.join(faults)}")
            self._unchecked_shapes = None


def padding_mask(images: Tensor, samples: list[DetDataSample] | None) -> Tensor | None:
    """[B, H, W], True outside each sample's `img_shape`, or None when no image is padded."""
    sizes = [tuple(sample.img_shape[:2]) for sample in samples or ()]
    if all(size == images.shape[-2:] for size in sizes):
        return None
    padding = torch.ones_like(images[:, 0], dtype=torch.bool)
    for mask, (height, width) in zip(padding, sizes, strict=True):
        mask[:height, :width] = False
    return padding
