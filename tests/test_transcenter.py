"""TransCenter's targets, losses and its sparse, cached inference."""

import math

import pytest
import torch
from helpers import build, padded_batch, randomised
from hypothesis import given
from hypothesis import strategies as st
from mmcv.ops import MultiScaleDeformableAttention as StockAttention
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.hub import get_config
from mmengine.structures import InstanceData
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou_loss

from dab_mm.config_files import read_config
from dab_mm.inference import centres as on_arrays
from dab_mm.layers import MultiScaleDeformableAttention
from dab_mm.layers.tokens import padding_mask
from dab_mm.tracking.displacement_targets import Noise, backward_targets
from dab_mm.tracking.optimizer import AdaptiveClipAdamW
from dab_mm.tracking.targets import detection_targets

SIZE, MAP = (72, 104), (18, 26)  # levels that don't halve evenly
NO_NOISE = Noise(0, 0, 0)


def small_model(**settings):
    cfg = read_config("transcenter_r18_finetune")
    cfg.model.backbone.update(base_channels=8, init_cfg=None)
    cfg.model.neck.in_channels = [16, 32, 64]
    settings = {"decoder.num_layers": 2, "bbox_head.num_classes": 2, **settings}
    cfg.merge_from_dict({f"model.{path}": value for path, value in settings.items()})
    return randomised(build(cfg))


def labelled(boxes, ids=None, labels=None, ignored=(), **meta):
    def instances(boxes, ids=None, labels=None):
        return InstanceData(
            bboxes=torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
            instances_ids=torch.tensor(ids or range(len(boxes)), dtype=torch.long),
            labels=torch.tensor(labels or [0] * len(boxes), dtype=torch.long),
        )

    return DetDataSample(
        gt_instances=instances(boxes, ids, labels),
        ignored_instances=instances(ignored),
        metainfo=dict(img_shape=SIZE, scale_factor=(1.0, 1.0)) | meta,
    )


def heatmap_of(corners, size):
    return torch.from_numpy(on_arrays.heatmap_of(corners.numpy(), size))


def video(*frames):
    return TrackDataSample(video_data_samples=list(frames))


def pairs():
    return [
        video(
            labelled(
                [(-9, 5, 30, 61), (50, 9, 83, 40)], [7, 0], [1, 0], ignored=[(60, 30, 99, 70)]
            ),
            labelled([(55, 7, 88, 39)], [0]),
        ),
        video(labelled([(20, 20, 51, 90)]), labelled([], content_box=(0, 8, 90, 64))),
    ]


@pytest.mark.parametrize("reference_size", [2, 4])
def test_mmcvs_attention_weights_give_equal_outputs(reference_size):
    stock = randomised(StockAttention(32, 4, 2, 3, batch_first=True)).eval()
    ours = MultiScaleDeformableAttention(32, 4, 2, 3).eval()
    assert_close(ours.sampling_offsets.bias, StockAttention(32, 4, 2, 3).sampling_offsets.bias)
    ours.load_state_dict(stock.state_dict())
    inputs = dict(
        query=torch.randn(2, 5, 32),
        query_pos=torch.randn(2, 5, 32),
        value=torch.randn(2, 26, 32),
        key_padding_mask=torch.rand(2, 26) < 0.3,
        reference_points=torch.rand(2, 5, 2, reference_size),
        spatial_shapes=torch.tensor([[4, 5], [2, 3]]),
        level_start_index=torch.tensor([0, 20]),
    )
    assert_close(ours(**inputs), stock(**inputs))


def test_trunk_takes_deformable_detrs_weights_and_equals_it():
    cfg = get_config("mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py")
    ours_cfg = read_config("transcenter_r50_coco_person")
    for model in (cfg.model, ours_cfg.model):
        model.backbone.update(base_channels=8, init_cfg=None)
        model.neck.update(in_channels=[64, 128, 256], bias=True)
        model.encoder.num_layers = model.decoder.num_layers = 2
    stock, ours = MODELS.build(cfg.model).eval(), build(ours_cfg).eval()
    stock.level_embed.data.zero_()  # it starts as uninitialised memory
    randomised(stock)
    ours.load_state_dict(stock.state_dict(), strict=False)
    images, samples = padded_batch().values()
    with torch.no_grad():
        inputs, _ = stock.pre_transformer(stock.extract_feat(images), samples)
        memory = ours.encode(images, padding_mask(images, samples))
        expected = stock.forward_encoder(**inputs)["memory"]
    assert_close(memory.content[~memory.padding], expected[~memory.padding], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("with_offsets", [True, False])
@pytest.mark.parametrize("peaks", [3, 300])
def test_cached_sparse_inference_equals_the_dense_form_at_the_peaks(with_offsets, peaks):
    settings = {"test_cfg.score_thr": 0, "test_cfg.max_per_img": peaks}
    settings |= {"tracker.score_thr": 0, "tracker.birth_thr": 0, "tracker.confirm_frames": 1}
    model = small_model(**settings, **{"bbox_head.with_offsets": with_offsets}).eval()
    images, origin = torch.randn(3, 3, *SIZE), torch.tensor([0, 8])
    meta = dict(content_box=(0, 8, 96, 64), scale_factor=(0.5, 0.25))
    frames, encoded = [labelled([], frame_id=t, **meta) for t in range(3)], []
    hook = model.backbone.register_forward_hook(lambda *_: encoded.append(1))
    for image, frame in zip(images, frames, strict=True):
        model(image[None, None], [video(frame)], mode="predict")
    hook.remove()
    assert len(encoded) == 3

    tracked, scale = torch.zeros(0, 4), torch.tensor(meta["scale_factor"])
    for t, frame in enumerate(frames):
        pair, heatmap = images[[t, max(t - 1, 0)]][None], heatmap_of(tracked, MAP)[None]
        dense = model(pair, [video(frame, frame)], mode="tensor", previous_heatmap=heatmap)
        logits = dense.pop("heatmap_logits")[0]
        is_peak = logits == torch.max_pool2d(logits, 3, 1, 1)
        scores, best = logits[is_peak].sigmoid().topk(min(peaks, is_peak.sum()))
        labels, y, x = is_peak.nonzero()[best].T
        at = {name: output[0, :, y, x].T for name, output in dense.items()}
        cells = torch.stack([x, y], 1)
        centres = cells + at.get("subcell_offset", 0.5) + at.get("box_offset", 0)

        found = frame.pred_instances
        corners = (found.bboxes.view(-1, 2, 2) * scale + origin) / 4
        close = dict(atol=1e-4, rtol=1e-4)
        assert_close((found.scores, found.labels), (scores, labels))
        assert_close((corners.mean(1), corners.diff(dim=1)[:, 0]), (centres, at["size"]), **close)
        assert_close(centres + found.displacements * scale / 4, cells + at["displacement"], **close)
        tracked = (frame.pred_track_instances.bboxes.view(-1, 2, 2) * scale + origin).flatten(1)
        assert len(tracked)


def test_a_blank_frame_has_no_tracks():
    frame = labelled([])
    model = small_model(**{"test_cfg.score_thr": 0.99}).eval()
    model(torch.zeros(1, 1, 3, *SIZE), [video(frame)], mode="predict")
    assert len(frame.pred_instances) == len(frame.pred_track_instances) == 0


def gaussian(box, size, unit):
    """The recipe, pixel by pixel, on a map of `size` whose cells are `unit` pixels."""
    limits = [size[1], size[0]] * 2
    left, top, right, bottom = (min(max(v / unit, 0), n) for v, n in zip(box, limits, strict=True))
    w, h = math.ceil(right - left), math.ceil(bottom - top)
    r = math.floor(math.sqrt(0.49 * (w + h) ** 2 + 0.84 * w * h) - 0.7 * (w + h))
    dx = torch.arange(size[1]) - math.floor((left + right) / 2)
    dy = torch.arange(size[0])[:, None] - math.floor((top + bottom) / 2)
    peak = torch.exp(-(dx**2 + dy**2) / (2 * ((2 * r + 1) / 6) ** 2))
    return peak * (dx.abs() <= r) * (dy.abs() <= r)


box = st.tuples(st.integers(-20, 100), st.integers(-20, 68), *[st.integers(22, 90)] * 2).map(
    lambda b: (b[0] + 0.25, b[1] + 0.5, b[0] + b[2], b[1] + b[3])
)


@given(st.lists(box, min_size=1, max_size=4))
def test_targets_follow_the_recipe_and_decode_to_their_boxes(boxes):
    frame = labelled(boxes)
    targets = detection_targets([frame], MAP, 1, 300)
    backwards = backward_targets([frame], [frame], MAP, 300, NO_NOISE)
    assert_close(targets.heatmap[0, 0], torch.stack([gaussian(b, MAP, 4) for b in boxes]).amax(0))
    previous = torch.stack([gaussian(b, SIZE, 1) for b in boxes]).amax(0)[::4, ::4]
    assert_close(backwards.previous_heatmap[0, 0], previous)
    assert_close(heatmap_of(frame.gt_instances.bboxes, MAP)[0], previous)
    objects = targets.objects
    centres = objects.cells + objects.subcell_offset + objects.box_offset
    corners = torch.cat([centres - objects.size / 2, centres + objects.size / 2], 1)
    assert_close(4 * corners, frame.gt_instances.bboxes)
    assert_close(backwards.displacement, objects.subcell_offset)


def test_noise_omits_peaks_and_aims_their_displacement_at_the_jittered_centre():
    frames = [labelled([(32, 16, 72, 56)])] * 400
    targets = backward_targets(frames, frames, MAP, 300, Noise())
    omitted = ~targets.previous_heatmap.flatten(1).any(1)
    displacement = targets.displacement
    assert omitted.float().mean() == pytest.approx(0.4, abs=0.07)
    assert not displacement[~omitted].any()
    assert displacement[omitted].std() == pytest.approx(0.05 * 40 / 4, rel=0.15)


def test_losses_equal_the_formulas_on_the_dense_outputs():
    model = small_model(**{"decoder.num_layers": 1, "train_cfg.noise": NO_NOISE._asdict()}).eval()
    images, samples = torch.randn(2, 2, 3, *SIZE), pairs()
    losses = model(images, samples, mode="loss")
    previous = torch.stack([heatmap_of(pair[1].gt_instances.bboxes, MAP) for pair in samples])
    dense = model(images, samples, mode="tensor", previous_heatmap=previous)

    boxes = torch.cat([pair[0].gt_instances.bboxes for pair in samples])
    image, label = [0, 0, 1], [1, 0, 0]
    heatmap, counted = torch.zeros(2, 2, *MAP), torch.ones(2, 2, *MAP)
    heatmap[image, label] = torch.stack([gaussian(box.tolist(), MAP, 4) for box in boxes])
    counted[0, 0, 7:18, 15:25] = 0
    p = dense["heatmap_logits"].sigmoid().clamp(1e-4, 1 - 1e-4)
    negative = counted * (1 - heatmap) ** 4 * p**2 * (1 - p).log()
    focal = -torch.where(heatmap == 1, (1 - p) ** 2 * p.log(), negative).sum()

    c = torch.tensor([[15, 33], [66.5, 24.5], [35.5, 46]]) / 4
    cell, corners = c.floor().long(), boxes / 4
    at = {name: output[image, :, cell[:, 1], cell[:, 0]] for name, output in dense.items()}
    centre, size = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
    pred_centre = cell + at["subcell_offset"] + at["box_offset"]
    pred = torch.cat([pred_centre - at["size"] / 2, pred_centre + at["size"] / 2], 1)
    height = ((at["size"] + size)[:, 1:] / 2).clamp(min=1)
    box_l1 = (pred_centre - centre).abs() / torch.tensor([26, 18]) + (
        at["size"] - size
    ).abs() / height
    previous_centre = torch.tensor([71.5, 23]) / 4
    expected = dict(
        loss_heatmap=focal / 3,
        loss_subcell_offset=(at["subcell_offset"] - (c - cell)).abs().sum() / 6,
        loss_box_offset=0.1 * (at["box_offset"] - (centre - c)).abs().sum() / 6,
        loss_size=0.1 * (at["size"] - size).abs().sum() / 6,
        loss_displacement=(at["displacement"][1] - (previous_centre - cell[1])).abs().sum() / 2,
        loss_box=0.5 * box_l1.sum() / 3,
        loss_giou=2.0 * generalized_box_iou_loss(pred, corners, "sum") / 3,
    )
    assert_close(losses, expected, atol=1e-4, rtol=1e-4)


def test_displacement_trains_only_the_tracking_branch():
    model = small_model().train()
    model(torch.randn(2, 2, 3, *SIZE), pairs(), mode="loss")["loss_displacement"].backward()
    trained = {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert trained == {
        name for name, _ in model.named_parameters() if "tracking" in name or "displacement" in name
    }


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("samples", [pairs(), [video(labelled([]), labelled([]))] * 2])
def test_every_parameter_gets_a_gradient_also_without_objects(samples, precision):
    model = small_model(precision=precision).train()
    losses = model(torch.randn(2, 2, 3, *SIZE), samples, mode="loss")
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    sum(losses.values()).backward()
    assert all(w.grad.isfinite().all() for w in model.parameters() if w.requires_grad)


def test_recomputing_the_decoder_changes_no_gradient():
    def gradients(with_cp):
        model.decoder.detection.with_cp = model.decoder.tracking.with_cp = with_cp
        model.zero_grad()
        torch.manual_seed(0)
        sum(model.loss(inputs, pairs()).values()).backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    model = small_model(**{"decoder.layer_cfg.ffn_cfg.ffn_drop": 0.5}).train()
    inputs = torch.randn(2, 2, 3, *SIZE)
    assert_close(gradients(True), gradients(False))


def test_bfloat16_inference_is_near_float32():
    model, image = small_model(**{"test_cfg.score_thr": 0}).eval(), torch.randn(1, 1, 3, *SIZE)
    best = []
    for model.precision in ("fp32", "bf16"):
        found = model(image, [video(labelled([], frame_id=0))], mode="predict")[0][0].pred_instances
        assert found.bboxes.dtype == torch.float32
        best.append(found.scores[:5])
    assert_close(*best, atol=0, rtol=0.05)


def test_adaptive_clipping_by_filter_column_and_vector():
    weights = [torch.full((2, 1, 2, 2), 50.0), torch.full((4, 2), 50.0), torch.zeros(4)]
    for weight in weights:
        weight.requires_grad_().grad = torch.full_like(weight, 3.0)
    weights[0].grad[0] = weights[1].grad[:, 0] = 0.25
    AdaptiveClipAdamW(weights, lr=0.0).step()
    assert_close(weights[0].grad[:, 0, 0, 0], torch.tensor([0.25, 0.5]))
    assert_close(weights[1].grad[0], torch.tensor([0.25, 0.5]))
    assert weights[2].grad.norm() == pytest.approx(1e-5)


def test_objects_past_the_limit_are_reported_once(monkeypatch):
    logged = []
    monkeypatch.setattr("dab_mm.tracking.base.print_log", lambda *line: logged.append(line))
    model, samples = small_model(train_cfg=dict(max_objects=1)), pairs()
    inputs = torch.randn(len(samples), 2, 3, *SIZE)
    for _ in range(2):
        model(inputs, samples, mode="loss")
    assert len(logged) == 1 and "only the first 1 of any frame" in logged[0][0]
