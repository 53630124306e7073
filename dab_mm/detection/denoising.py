"""Denoising queries (Li et al., arXiv 2203.01305): true boxes, spoiled, to be restored."""

from itertools import accumulate
from typing import NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor, nn

from dab_mm.detection.anchors import LOGIT_EPS
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS


class NoisyQueries(NamedTuple):
    """N slots for each image: in each group, as many as any image has chosen boxes."""

    content: Tensor  # [B, N, D]
    anchors: Tensor  # [B, N, 4]
    unused: Tensor  # [B, N]
    pairs: Tensor  # [3, groups * G]: image, slot, and true box counted through the batch
    groups: Tensor  # [N]

    def attn_mask(self, num_ordinary: int) -> Tensor:
        """The self-attention's mask, these queries first: a group is seen only by itself."""
        groups = torch.cat([self.groups, self.groups.new_full((num_ordinary,), -1)])
        return (groups[:, None] != groups) & (groups >= 0)


@MODELS.register_module()
class DenoisingQueries(nn.Module):
    """Makes `num_groups` spoiled copies of a batch's true boxes.

    Args:
        box_noise: A centre moves by up to this share of half the size, and the size by this share.
        label_noise: The share of labels that are drawn anew.
        max_queries: In a crowded batch, make fewer groups rather than more queries than this.
        max_boxes: Of an image with more boxes, copy a random choice of so many. The
            self-attention's mask grows with the square of their number.
    """

    def __init__(
        self,
        num_classes: int,
        embed_dims: int,
        num_groups: int = 5,
        box_noise: float = 0.4,
        label_noise: float = 0.2,
        max_queries: int = 1000,
        max_boxes: int = 1000,
    ) -> None:
        super().__init__()
        self.label_embedding = nn.Embedding(num_classes, embed_dims)
        self.num_groups, self.max_queries = num_groups, max_queries
        self.max_boxes = max_boxes
        self.box_noise, self.label_noise = box_noise, label_noise

    def forward(self, samples: list[DetDataSample]) -> NoisyQueries:
        truths = [sample.gt_instances for sample in samples]
        labels = torch.cat([truth.labels for truth in truths])
        corners = torch.cat(
            [
                truth.bboxes / upload([*sample.img_shape[1::-1]] * 2, truth.bboxes)
                for truth, sample in zip(truths, samples, strict=True)
            ]
        )
        chosen = [self._choose(len(truth)) for truth in truths]
        group_size = max(1, *map(len, chosen))
        num_groups = max(1, min(self.num_groups, self.max_queries // group_size))
        slots = [
            (image, group * group_size + index, first + box)
            for group in range(num_groups)
            for image, first in enumerate(accumulate(map(len, truths[:-1]), initial=0))
            for index, box in enumerate(chosen[image])
        ]
        image, slot, gt = pairs = upload(slots, labels).view(-1, 3).T

        boxes, labels = bbox_xyxy_to_cxcywh(corners)[gt], labels[gt]
        reach = self.box_noise * torch.cat([boxes[:, 2:] / 2, boxes[:, 2:]], 1)
        boxes = (boxes + reach * (2 * torch.rand_like(boxes) - 1)).clamp(LOGIT_EPS, 1)
        redrawn = torch.randint_like(labels, self.label_embedding.num_embeddings)
        labels = torch.where(torch.rand_like(boxes[:, 0]) < self.label_noise, redrawn, labels)

        shape, content = (len(samples), num_groups * group_size), self.label_embedding(labels)
        return NoisyQueries(
            content=content.new_zeros(*shape, content.shape[1]).index_put((image, slot), content),
            anchors=boxes.new_full((*shape, 4), 0.5).index_put((image, slot), boxes),
            unused=boxes.new_ones(shape).index_put((image, slot), boxes.new_zeros(())).bool(),
            pairs=pairs,
            groups=torch.arange(shape[1], device=labels.device) // group_size,
        )

    def _choose(self, count: int) -> list[int]:
        if count <= self.max_boxes:
            return list(range(count))
        return torch.randperm(count)[: self.max_boxes].tolist()
