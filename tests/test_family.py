"""Denoising, anchors from the encoder, and the variants of Conditional DETR."""

import pytest
import torch
from helpers import (
    build,
    losses_and_gradients,
    padded_batch,
    randomised,
    shrunk,
    small_config,
    small_model,
)
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from torch.testing import assert_close

from dab_mm.config_files import read_config
from dab_mm.detection import DenoisingQueries
from dab_mm.layers import ConditionalCrossAttention
from dab_mm.layers.tokens import padding_mask


def deformable_model(**settings):
    cfg = small_config("dab_deformable_detr_r50")
    cfg.merge_from_dict({"model": settings})
    return randomised(build(cfg))


MODELS = {
    "dab": lambda: small_model("dn_dab_detr_r50"),
    "dab with patterns": lambda: small_model("dn_dab_detr_r50", num_patterns=2),
    "deformable": lambda: deformable_model(denoising={"num_groups": 3}),
    "encoder's anchors": lambda: deformable_model(
        denoising={"num_groups": 3}, anchors_from_encoder=True
    ),
}


def decoder_outputs(model, batch):
    outputs = []
    hook = model.decoder.register_forward_hook(lambda *arguments: outputs.extend(arguments[2]))
    losses = model(**batch, mode="loss")
    hook.remove()
    return outputs, losses


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("box_counts", [(3, 1), (0, 7), (0, 0)], ids=str)
def test_denoising_leaks_nothing(name, box_counts):
    model, batch = MODELS[name]().train(), padded_batch(box_counts=box_counts)
    outputs, losses = decoder_outputs(model, batch)
    model.denoising = None
    plain_outputs, plain_losses = decoder_outputs(model, batch)
    count = plain_outputs[0].shape[2]
    assert outputs[0].shape[2] > count
    assert_close([output[:, :, -count:] for output in outputs], plain_outputs, atol=1e-5, rtol=1e-5)
    assert_close({name: losses[name] for name in plain_losses}, plain_losses)
    assert (losses["dn_loss_bbox"] > 0) == any(box_counts)


def test_a_group_sees_no_other_group():
    model, batch = MODELS["dab"]().train(), padded_batch(box_counts=(2, 2))
    noisy = model.denoising(batch["data_samples"])
    model.denoising.forward = lambda samples: noisy
    (before, _), _ = decoder_outputs(model, batch)
    noisy.anchors[:, :2] = 0.3
    (after, _), _ = decoder_outputs(model, batch)
    assert not torch.allclose(before[:, :, :2], after[:, :, :2])
    assert_close(before[:, :, 2:], after[:, :, 2:])


@given(st.tuples(st.integers(0, 9), st.integers(0, 9)))
def test_noisy_boxes_stay_near_the_true_box_that_they_are_paired_with(box_counts):
    samples = padded_batch(box_counts=box_counts)["data_samples"]
    noisy = DenoisingQueries(3, 8, max_queries=20)(samples)
    sizes = [torch.tensor([*sample.img_shape[::-1]] * 2) for sample in samples]
    corners = [
        sample.gt_instances.bboxes / size for sample, size in zip(samples, sizes, strict=True)
    ]
    image, slot, gt = noisy.pairs
    truth = bbox_xyxy_to_cxcywh(torch.cat(corners))[gt]
    reach = 0.4 * torch.cat([truth[:, 2:] / 2, truth[:, 2:]], 1)
    assert ((noisy.anchors[image, slot] - truth).abs() <= reach + 1e-3).all()
    assert len(gt) == (~noisy.padding).sum() == sum(box_counts) * min(5, 20 // max(1, *box_counts))


def test_denoising_without_noise_has_no_box_loss_at_the_start():
    cfg = shrunk(read_config("dn_dab_detr_r50"), **{"denoising.box_noise": 0})
    losses = build(cfg).train()(**padded_batch(), mode="loss")
    assert losses["dn_loss_bbox"] < 1e-4 < losses["loss_bbox"]
    assert losses["d0.dn_loss_iou"] < 1e-4


def test_the_encoders_anchors_are_its_best_tokens_of_the_picture():
    model = deformable_model(anchors_from_encoder=True).eval()
    for parameter in model.proposer.fc_reg.layers[-1].parameters():
        parameter.data.zero_()
    images, samples = padded_batch(((64, 128), (128, 64))).values()
    memory = model.encode(images, padding_mask(images, samples))
    _, anchors, (logits, _) = model.queries(memory)
    scores = model.proposer.fc_cls(model.proposer.project(memory.content)).amax(-1)
    assert_close(logits[0].amax(-1), scores[0][~memory.padding[0]].topk(12).values)
    # A prior of side 0.05 is at stride 8, and each next level doubles both.
    cells = anchors[0, :, :2] * torch.tensor([128, 64]) / (anchors[0, :, 2:] / 0.05 * 8)
    assert_close(cells % 1, torch.full_like(cells, 0.5), atol=1e-3, rtol=0)
    assert not anchors.requires_grad and anchors.max() < 1


@pytest.mark.parametrize(
    "make",
    [
        *MODELS.values(),
        lambda: deformable_model(anchors_from_encoder=True, num_queries=5000, precision="bf16"),
        lambda: small_model("conditional_detr_r50_learned_points"),
        lambda: small_model("conditional_detr_r50_add", precision="bf16"),
    ],
)
@pytest.mark.parametrize("box_counts", [(3, 2), (0, 0)], ids=str)
def test_every_parameter_is_trained_and_the_model_predicts(make, box_counts):
    model, batch = make(), padded_batch(box_counts=box_counts)
    _, gradients = losses_and_gradients(model, batch)
    assert [name for name, grad in gradients.items() if grad is None or grad.isnan().any()] == []
    assert len(model.eval()(**batch, mode="predict")[0].pred_instances) == 12


def test_the_ablation_attends_with_the_sums():
    attention = randomised(ConditionalCrossAttention(8, 1, add_position=True))
    attention.mark_as_later_layer()
    query, key, key_pos, spatial = torch.randn(4, 1, 5, 8)
    queries = attention.qcontent_proj(query) + attention.qpos_sine_proj(spatial)
    keys = attention.kcontent_proj(key) + attention.kpos_proj(key_pos)
    attended = (queries @ keys.mT / 8**0.5).softmax(-1) @ attention.v_proj(key)
    found = attention(query, key, None, key_pos, None, spatial)
    assert_close(found, query + attention.out_proj(attended))
