"""The options that MMDetection lacks, and the detectors at their edges."""

import math

import pytest
import torch
from helpers import build, losses_and_gradients, padded_batch, small_config, small_model
from hypothesis import given
from hypothesis import strategies as st
from mmengine.model import ExponentialMovingAverage
from torch.testing import assert_close

from dab_mm import InputError
from dab_mm.config_files import CONFIG_DIR, read_config
from dab_mm.detection.anchors import FrozenCentreAnchors, refine
from dab_mm.detection.matching import ToMatch, match
from dab_mm.layers import SinePositionalEncoding

CONFIGS = [path.stem for path in CONFIG_DIR.glob("*detr*.py")] + ["examples/from_stock_config"]


@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_each_config_builds_our_parts(name):
    model = build(read_config(name))
    attention = model.decoder.layers[0].cross_attn
    for part in (model, model.backbone, model.encoder, model.decoder, attention, model.bbox_head):
        assert type(part).__module__.startswith("dab_mm")


def test_swapped_parts_train():
    model = build(read_config("examples/swapped_parts"))
    assert type(model.backbone).__name__ == "ResNeXt"
    assert type(model.decoder.layers[0].cross_attn).__name__ == "ConditionalCrossAttention"
    _, gradients = losses_and_gradients(model, padded_batch())
    assert all(gradient is not None for gradient in gradients.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"decoder.iter_update": False},
        {"decoder.query_dim": 2, "with_random_refpoints": True},
        {"decoder.return_intermediate": False},
        {"bbox_head.bbox_embed_diff_each_layer": True, "bbox_head.aux_loss": False},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_every_trainable_parameter_gets_a_finite_gradient(settings):
    _, gradients = losses_and_gradients(small_model(**settings), padded_batch())
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_without_aux_loss_only_the_last_layer_counts():
    model, batch = small_model(), padded_batch()
    losses = model(**batch, mode="loss")
    model.bbox_head.aux_loss = False
    last = {name: losses[name] for name in ("loss_cls", "loss_bbox", "loss_iou")}
    assert_close(model(**batch, mode="loss"), last)


@pytest.mark.parametrize("iter_update", [True, False])
def test_anchors_move_only_with_iter_update(iter_update):
    model = small_model(**{"decoder.iter_update": iter_update})
    _, anchors = model.decode(model.encode(torch.randn(1, 3, 64, 64), None))
    assert_close(anchors[0, 0], model.query_embedding.weight.sigmoid())
    assert torch.equal(anchors[0], anchors[2]) != iter_update


def test_prediction_uses_the_last_layers_own_box_mlp():
    model = small_model(**{"bbox_head.bbox_embed_diff_each_layer": True}).eval()
    batch = padded_batch()
    expected = model.bbox_head.predict_by_feat(*model(**batch), batch["data_samples"], True)
    assert_close(model(**batch, mode="predict")[0].pred_instances.bboxes, expected[0].bboxes)


def test_random_centres_stay_frozen_under_weight_decay():
    model = small_model(with_random_refpoints=True)
    before = model.state_dict()["query_embedding.weight"].clone()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
    losses_and_gradients(model, padded_batch())
    optimizer.step()
    after = model.state_dict()["query_embedding.weight"]
    assert torch.equal(after[:, :2], before[:, :2])
    assert (after[:, 2:] != before[:, 2:]).all()

    other = small_model(with_random_refpoints=True)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other.query_embedding.weight, after)


def test_anchor_logits_are_clamped_at_the_authors_epsilon():
    boxes = refine(torch.tensor([[0.0, 1.0, 1e-4, 0.5]]), torch.zeros_like, torch.ones(1, 4))
    expected = [1e-3 / 1.001, 1 / 1.001, 1e-3 / (1e-3 + 1 - 1e-4), 0.5]
    assert_close(boxes, torch.tensor([expected]), rtol=1e-5, atol=0)


def test_each_axis_has_its_own_temperature():
    code = SinePositionalEncoding(4, temperature=(4, 9))(torch.zeros(1, 3, 5, dtype=torch.bool))
    y_phases, x_phases = (3, 3 / 2), (5, 5 / 3)
    expected = [wave(phase) for phase in (*y_phases, *x_phases) for wave in (math.sin, math.cos)]
    assert_close(code[0, :, -1, -1], torch.tensor(expected))


@given(height=st.integers(1, 4), width=st.integers(1, 4), seed=st.integers(0, 99))
def test_padded_tokens_change_nothing(height, width, seed):
    torch.manual_seed(seed)
    model = small_model().eval()
    model.extract_feat = lambda features: [features]
    features = torch.randn(1, 32, 4, 4)
    padded = padded_batch([(height, width)], [0])["data_samples"]
    assert_close(model(features, padded), model(features[..., :height, :width]), atol=1e-4, rtol=0)


def test_nms_drops_only_the_worse_duplicates_of_a_class():
    head = small_model(**{"test_cfg.nms_iou": 0.7, "test_cfg.max_per_img": 4}).bbox_head
    boxes = torch.tensor([[0.5, 0.5, 0.4, 0.4], [0.5, 0.5, 0.4, 0.38], [0.5, 0.5, 0.4, 0.2]])
    logits = torch.tensor([[3.0, -9, -9], [4, 2, -9], [1, -9, -9]])
    samples = padded_batch([(100, 100)], [0])["data_samples"]
    (found,) = head.predict_by_feat(logits[None, None], boxes[None, None], samples, False)
    assert found.scores.logit().round().tolist() == [4, 2, 1]


@pytest.mark.parametrize("name", ["dab_detr_r50", "detr_r50"])
def test_fewer_candidates_than_max_per_img(name):
    settings = {"num_queries": 10, "bbox_head.num_classes": 1, "test_cfg.max_per_img": 300}
    samples = small_model(name, **settings).eval()(**padded_batch(), mode="predict")
    assert [len(sample.pred_instances) for sample in samples] == [10, 10]


@pytest.mark.parametrize("name", ["dab_detr_r50", "detr_r50"])
def test_bfloat16_is_close_and_returns_float32(name):
    model, batch = small_model(name).eval(), padded_batch()
    with torch.no_grad():
        exact = model(**batch)
        model.precision = "bf16"
        rounded = model(**batch)
    assert_close(rounded[1], exact[1], atol=0.05, rtol=0)
    assert rounded[0].dtype == torch.float32
    assert not torch.equal(rounded[0], exact[0])


def test_losses_of_float16_outputs_do_not_overflow():
    head = small_model().bbox_head
    samples = padded_batch([(900, 900)], [2])["data_samples"]
    logits, boxes = torch.randn(1, 1, 12, 3).half(), torch.full((1, 1, 12, 4), 0.7).half()
    expected = head.loss_by_feat(logits.float(), boxes.float(), samples)
    assert_close(head.loss_by_feat(logits, boxes, samples), expected)


def test_outputs_that_are_not_finite_name_the_images():
    model, batch = small_model(), padded_batch()
    batch["inputs"][0] = torch.nan
    batch["data_samples"][0].set_metainfo(dict(img_path="broken.jpg"))
    with pytest.raises(FloatingPointError, match=r"broken\.jpg"):
        model(**batch, mode="loss")


@pytest.mark.parametrize(
    "settings", [{"precision": "int8"}, {"decoder.query_dim": 3}, {"decoder.query_scale_type": "x"}]
)
def test_unknown_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings)).split(".")[-1]):
        small_model(**settings)


def test_a_cpu_without_fast_bfloat16_stays_in_float32(monkeypatch):
    model, batch = small_model().eval(), padded_batch()
    expected = model(**batch)
    model.precision = "bf16"
    assert not torch.equal(model(**batch)[0], expected[0])
    monkeypatch.setattr("dab_mm.layers.network.cpu_suits_bfloat16", lambda: False)
    assert torch.equal(model(**batch)[0], expected[0])


@pytest.mark.parametrize("update_buffers", [True, False])
@pytest.mark.parametrize("count", [1, 5])
def test_the_sizes_of_anchors_with_frozen_centres_are_averaged(update_buffers, count):
    anchors = FrozenCentreAnchors(count, 4)
    first = anchors.weight.detach()
    average = ExponentialMovingAverage(anchors, momentum=0.25, update_buffers=update_buffers)
    for _ in range(2):
        average.update_parameters(anchors)
        average.load_state_dict(average.state_dict())
        anchors.sizes.data += 1
    assert_close(average.module.sizes.data, first[:, 2:] + 0.25)
    assert_close(average.module.centres.data, first[:, :2])
    assert [name for name, _ in anchors.named_parameters()] == ["centres", "sizes"]


def test_matching_in_parts_gives_the_same_losses(monkeypatch):
    model, batch = small_model(), padded_batch([(64, 64)] * 3, (5, 0, 20))
    expected = model(**batch, mode="loss")
    monkeypatch.setattr("dab_mm.detection.matching.MAX_COSTS_AT_ONCE", 30)
    assert_close(model(**batch, mode="loss"), expected, rtol=0, atol=0)


def test_denoising_copies_only_some_of_a_crowd():
    denoising = dict(num_groups=1, max_boxes=4, box_noise=0, label_noise=0)
    samples = padded_batch([(64, 64)] * 2, (30, 2))["data_samples"]
    noisy = small_model(denoising=denoising).denoising(samples)
    image, slot, gt = noisy.pairs
    assert noisy.anchors.shape == (2, 4, 4)
    assert image.tolist() == [0, 0, 0, 0, 1, 1] and len(gt.unique()) == 6
    corners = torch.cat([sample.gt_instances.bboxes for sample in samples])[gt] / 64
    assert_close(noisy.anchors[image, slot, :2], (corners[:, :2] + corners[:, 2:]) / 2)


@pytest.mark.parametrize("num_queries, each", [(12, 3), (9, 2), (3, 1)])
def test_a_box_gets_its_nearest_queries_while_there_are_enough(num_queries, each):
    (sample,) = padded_batch([(100, 100)], [4])["data_samples"]
    truth = sample.gt_instances.bboxes
    corners = truth.repeat(3, 1)[None, None, :num_queries]
    costs = [lambda pred, gt, meta: torch.cdist(pred.bboxes, gt.bboxes)]
    task = ToMatch(torch.zeros(1, 1, num_queries, 3), corners, [sample])
    (matches,) = match([task], costs, matches_per_box=3)
    assert torch.equal(corners[0, 0, matches.query[0]], truth[matches.gt[0]])
    assert set(matches.gt[0].bincount().tolist()) == {each}


def test_levels_that_do_not_match_are_named():
    for settings, message in (
        ({"backbone.out_indices": (2, 3)}, "backbone gives 2 levels and the neck takes 3"),
        ({"neck.num_outs": 3}, "num_levels=4, and the neck gives 3"),
    ):
        cfg = small_config("dab_deformable_detr_r50")
        cfg.merge_from_dict({f"model.{path}": x for path, x in settings.items()})
        with pytest.raises(InputError, match=message):
            build(cfg)(**padded_batch())


@pytest.mark.skipif(torch.__version__ < "2.2", reason="has no float16 autocast on a CPU")
def test_a_tiny_anchor_does_not_overflow_in_float16():
    model = small_model().eval()
    model.query_embedding.weight.data[0, 2:] = -20
    autocast = torch.autocast("cpu", torch.float16)
    with autocast, torch.no_grad(), torch.backends.mkldnn.flags(enabled=False):
        assert all(output.isfinite().all() for output in model(**padded_batch()))
