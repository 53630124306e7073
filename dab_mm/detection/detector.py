"""What the detectors share: the trunk and MMDetection's three modes."""

from abc import abstractmethod
from typing import Any, ClassVar

from mmdet.models.detectors import BaseDetector
from mmdet.structures import DetDataSample
from torch import Tensor

from dab_mm.detection.decoder import Memory
from dab_mm.layers import ImageTokens
from dab_mm.layers.network import Network, xavier_matrices
from dab_mm.layers.tokens import padding_mask
from dab_mm.registry import PartConfig, build_part


class TransformerDetector(Network, BaseDetector):
    """Backbone, neck, encoder, decoder and head, each built from its config."""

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
        super().__init__(precision, data_preprocessor=data_preprocessor, init_cfg=init_cfg)
        self.train_cfg, self.test_cfg = train_cfg, test_cfg
        self.backbone = build_part(backbone)
        self.neck = build_part(neck) if neck else None
        self.positional_encoding = build_part(positional_encoding, type="SinePositionalEncoding")
        self.encoder = build_part(encoder, type=self.default_encoder)
        self.decoder = build_part(decoder, type=self.default_decoder)
        self.bbox_head = build_part(bbox_head, train_cfg=train_cfg, test_cfg=test_cfg)
        xavier_matrices(self.encoder, self.decoder)

    @abstractmethod
    def decode(self, memory: Any) -> tuple[Tensor, ...]:
        """Run the queries through the decoder, and return the head's inputs."""

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.backbone(images)
        return self.neck(features) if self.neck else features

    def encode(self, images: Tensor, padding: Tensor | None) -> Memory:
        """Encode `images` [B, 3, H, W], whose `padding` [B, H, W] is True outside each image."""
        features = self.extract_feat(images)[-1].to(images.dtype)
        return self.encoder(ImageTokens.of(features, padding, self.positional_encoding))

    def _head_inputs(self, images: Tensor, samples: list[DetDataSample] | None) -> tuple:
        with self.in_precision(images):
            return self.decode(self.encode(images, padding_mask(images, samples)))

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Every layer's class logits [L, B, Q, C] and normalised (cx, cy, w, h) [L, B, Q, 4]."""
        return self.bbox_head(*self._head_inputs(batch_inputs, batch_data_samples))

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        self.accept_loaded_weights()
        head_inputs = self._head_inputs(batch_inputs, batch_data_samples)
        return self.bbox_head.loss(*head_inputs, batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        self.check_loaded_weights()
        head_inputs = self._head_inputs(batch_inputs, batch_data_samples)
        detections = self.bbox_head.predict(*head_inputs, batch_data_samples, rescale=rescale)
        return self.add_pred_to_datasample(batch_data_samples, detections)
