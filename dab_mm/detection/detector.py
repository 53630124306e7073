"""What the detectors share: their parts, and MMDetection's three modes."""

from abc import abstractmethod
from typing import Any, ClassVar

from mmdet.models.detectors import BaseDetector
from mmdet.structures import DetDataSample
from torch import Tensor

from dab_mm.layers.network import Network, init_transformer_weights
from dab_mm.layers.tokens import padding_mask
from dab_mm.registry import PartConfig, build_part


class TransformerDetector(Network, BaseDetector):
    """A `Network` followed by a decoder and a head. A subclass adds its queries and `decode`.

    In every mode, `batch_inputs` are normalised and padded images [B, 3, H, W].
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
        super().__init__(
            backbone,
            neck,
            positional_encoding,
            encoder,
            self.default_encoder,
            precision,
            data_preprocessor=data_preprocessor,
            init_cfg=init_cfg,
        )
        self.train_cfg, self.test_cfg = train_cfg, test_cfg
        self.decoder = build_part(decoder, type=self.default_decoder)
        self.bbox_head = build_part(bbox_head, train_cfg=train_cfg, test_cfg=test_cfg)
        init_transformer_weights(self.encoder, self.decoder)

    @abstractmethod
    def decode(self, memory: Any) -> tuple[Tensor, ...]:
        """Run the queries through the decoder, and return the head's inputs, [L, B, Q, ...]."""

    def _head_inputs(
        self, images: Tensor, samples: list[DetDataSample] | None
    ) -> tuple[Tensor, ...]:
        with self.autocast(images):
            memory = self.encode(images, padding_mask(images, samples))
            return self.decode(memory)

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Every layer's class logits [L, B, Q, C] and normalised (cx, cy, w, h) [L, B, Q, 4]."""
        head_inputs = self._head_inputs(batch_inputs, batch_data_samples)
        return self.bbox_head(*head_inputs)

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        """The head's losses against each sample's `gt_instances`."""
        head_inputs = self._head_inputs(batch_inputs, batch_data_samples)
        return self.bbox_head.loss(*head_inputs, batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        """Set each sample's `pred_instances`: with `rescale`, in the original image's pixels."""
        head_inputs = self._head_inputs(batch_inputs, batch_data_samples)
        detections = self.bbox_head.predict(*head_inputs, batch_data_samples, rescale=rescale)
        return self.add_pred_to_datasample(batch_data_samples, detections)
