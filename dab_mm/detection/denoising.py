"""Denoising queries (Li et al., arXiv 2203.01305): true boxes with noise, to be reconstructed."""

from typing import NamedTuple

import torch
from mmdet.models.layers import inverse_sigmoid
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch import Tensor, nn

from dab_mm.detection.anchors import LOGIT_EPS
from dab_mm.detection.boxes import box_scale
from dab_mm.ops.transfer import upload
from dab_mm.registry import MODELS


class NoisyQueries(NamedTuple):
    """N queries for each image, in equal groups that are padded to the most boxes of any image."""

    content: Tensor  # [B, N, D]
    anchors: Tensor  # [B, N, 4]
    padding: Tensor  # [B, N], True where a query is left out of the loss
    pairs: Tensor  # [3, groups * G]: image, query, and true box counted through the batch
    group_ids: Tensor  # [N]

    def prepend_to(self, content: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Put these queries before `content` [B, Q, D] and `anchors` [B, Q, 2 or 4].

        Returns both, and the mask [N + Q, N + Q] by which a group is seen only by itself.
        """
        no_group = self.group_ids.new_full((content.shape[1],), -1)
        group_ids = torch.cat([self.group_ids, no_group])
        attn_mask = (group_ids[:, None] != group_ids) & (group_ids >= 0)
        content = torch.cat([self.content, content], 1)
        anchors = torch.cat([self.anchors[..., : anchors.shape[2]], anchors], 1)
        return content, anchors, attn_mask


@MODELS.register_module()
class DenoisingQueries(nn.Module):
    """Makes `num_groups` noisy copies of a batch's true boxes.

    Args:
        box_noise: A centre moves by up to this share of half the size, and the size by this share.
        label_noise: The share of labels that are drawn anew.
        max_queries: In a crowded batch, make fewer groups rather than more queries than this.
        max_boxes: Of an image with more boxes, copy a random choice of so many. The
            self-attention's mask grows with the square of their number.
        contrastive: As in DINO (arXiv 2203.03605), add to each group a negative copy of each box,
            which is trained as background and doesn't count towards `max_queries`. The noise then
            moves each edge: a positive's by up to `box_noise` times half the size, and a
            negative's by once to twice as much.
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
        contrastive: bool = False,
    ) -> None:
        super().__init__()
        self.label_embedding = nn.Embedding(num_classes, embed_dims)
        self.num_groups, self.max_queries = num_groups, max_queries
        self.max_boxes, self.contrastive = max_boxes, contrastive
        self.box_noise, self.label_noise = box_noise, label_noise

    def forward(self, samples: list[DetDataSample]) -> NoisyQueries:
        """The queries for the `gt_instances` of B samples."""
        gt_labels = torch.cat([sample.gt_instances.labels for sample in samples])
        gt_corners = torch.cat([_normalised_corners(sample) for sample in samples])

        chosen = self._choose_boxes(samples)
        num_places = max(1, *map(len, chosen))
        num_groups = max(1, min(self.num_groups, self.max_queries // num_places))
        copies_per_group = 2 if self.contrastive else 1
        num_copies = num_groups * copies_per_group
        triples = [
            (image, copy * num_places + place, gt)
            for copy in range(num_copies)
            for image, gt_indices in enumerate(chosen)
            for place, gt in enumerate(gt_indices)
        ]
        copies = upload(triples, gt_labels).view(num_copies, len(triples) // num_copies, 3)
        image, query, gt = copies.flatten(0, 1).T
        shape = len(samples), num_copies * num_places

        padding = torch.ones(shape, dtype=torch.bool, device=gt_labels.device)
        if self.contrastive:
            is_negative = query // num_places % 2
            boxes = self._boxes_with_noisy_edges(gt_corners[gt], is_negative)
            padding.fill_(not triples)  # DINO trains the spare places as background too
        else:
            boxes = self._noisy_boxes(bbox_xyxy_to_cxcywh(gt_corners)[gt])
            padding.index_put_((image, query), padding.new_zeros(()))
        content = self.label_embedding(self._noisy_labels(gt_labels[gt]))
        group_size = copies_per_group * num_places
        return NoisyQueries(
            content=content.new_zeros(*shape, content.shape[1]).index_put((image, query), content),
            anchors=boxes.new_full((*shape, 4), 0.5).index_put((image, query), boxes),
            padding=padding,
            pairs=copies[::copies_per_group].flatten(0, 1).T,
            group_ids=torch.arange(shape[1], device=gt_labels.device) // group_size,
        )

    def _choose_boxes(self, samples: list[DetDataSample]) -> list[list[int]]:
        """For each image, the true boxes to copy, counted through the batch."""
        chosen, first = [], 0
        for sample in samples:
            count = len(sample.gt_instances)
            if count <= self.max_boxes:
                indices = list(range(count))
            else:
                indices = torch.randperm(count)[: self.max_boxes].tolist()
            chosen.append([first + index for index in indices])
            first += count
        return chosen

    def _noisy_boxes(self, boxes: Tensor) -> Tensor:
        sizes = boxes[:, 2:]
        max_shift = self.box_noise * torch.cat([sizes / 2, sizes], 1)
        shift = max_shift * (2 * torch.rand_like(boxes) - 1)
        return (boxes + shift).clamp(LOGIT_EPS, 1)

    def _boxes_with_noisy_edges(self, corners: Tensor, is_negative: Tensor) -> Tensor:
        half_sizes = (corners[:, 2:] - corners[:, :2]).repeat(1, 2) / 2
        distances = torch.rand_like(corners) + is_negative[:, None]
        signs = 2 * torch.randint_like(corners, 2) - 1
        moved = corners + self.box_noise * half_sizes * distances * signs
        boxes = bbox_xyxy_to_cxcywh(moved.clamp(0, 1))
        return inverse_sigmoid(boxes, LOGIT_EPS).sigmoid()  # edges may have crossed

    def _noisy_labels(self, labels: Tensor) -> Tensor:
        random_labels = torch.randint_like(labels, self.label_embedding.num_embeddings)
        is_flipped = torch.rand_like(labels, dtype=torch.float32) < self.label_noise
        return torch.where(is_flipped, random_labels, labels)


def _normalised_corners(sample: DetDataSample) -> Tensor:
    corners = sample.gt_instances.bboxes
    return corners / upload(box_scale(sample), corners)
