"""TransCenter v2 and Lite: the encoder, targets, losses, augmentation and sparse inference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build, narrow_v2, randomised
from hypothesis import given
from hypothesis import strategies as st
from mmcv.transforms import TransformBroadcaster
from mmdet.models import ChannelMapper
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.structures import InstanceData
from reference import cases
from test_transcenter import MAP, SIZE, labelled, pairs, video
from torch.testing import assert_close

from dab_mm import InputError
from dab_mm.association.frames import Frame
from dab_mm.config_files import read_config
from dab_mm.data.config_parts import datasets_of, dicts_in, image_sizes
from dab_mm.layers import LevelProjections, MultiScaleDeformableAttention
from dab_mm.layers.tokens import MaskedTokens, padding_mask
from dab_mm.tracking.displacement_targets import QueryNoise, forward_targets
from dab_mm.tracking.targets import detection_targets
from dab_mm.visualization.heatmaps import explain_frame

NO_NOISE = QueryNoise(0, 0)
VERSIONS = ["v2", "lite"]
RESNET = dict(_delete_=True, type="dab_mm.ResNet", depth=18, base_channels=8)
BACKBONES = dict(
    pvt={},
    resnet={"backbone": RESNET, "neck.in_channels": [8, 16, 32, 64]},
    coarse_resnet={
        "backbone": dict(RESNET, out_indices=(1, 2, 3)),
        "neck": dict(in_channels=[16, 32, 64], num_outs=4),
        "fusion.doubles_size": True,
    },
)


def small_model(version="v2", backbone="pvt", **settings):
    cfg = read_config(f"transcenter_{version}_mot17")
    narrow_v2(cfg.model)
    for changes in (BACKBONES[backbone], settings):
        cfg.merge_from_dict({f"model.{path}": value for path, value in changes.items()})
    return randomised(build(cfg))


def test_the_encoder_equals_mmdetections_with_the_authors_epsilon():
    settings = dict(embed_dims=8, num_layers=[1, 2, 1, 1], out_indices=(1, 3))
    ours = MODELS.build(dict(type="dab_mm.PyramidVisionTransformerV2", **settings)).eval()
    stock = randomised(MODELS.build(dict(type="PyramidVisionTransformerV2", **settings))).eval()
    ours.load_state_dict(stock.state_dict())
    for name, module in stock.named_modules():
        if name.endswith(".norm"):
            module.eps = 1e-5
    images = torch.randn(2, 3, *SIZE)
    assert_close(ours(images), stock(images), atol=1e-4, rtol=1e-4)
    with torch.no_grad():  # the activation then runs in place
        assert_close(ours.finest_map(images), stock(images)[0], atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("settings", [{}, dict(num_outs=3), dict(act_cfg=dict(type="ReLU"))])
def test_the_neck_equals_mmdetections(settings):
    usual = dict(kernel_size=1, bias=True, norm_cfg=dict(type="GN", num_groups=4), act_cfg=None)
    stock = randomised(ChannelMapper([8, 40], 32, **usual | settings))
    ours = LevelProjections([8, 40], 32, **usual | settings)
    ours.load_state_dict(stock.state_dict())
    maps = [torch.randn(1, 8, 6, 8) + 3, torch.randn(1, 40, 3, 4)]
    assert_close(ours(maps), stock(maps))


@pytest.mark.parametrize("is_padded", [True, False])
def test_sampling_before_projecting_changes_no_output_or_gradient(is_padded):
    attention = randomised(MultiScaleDeformableAttention(32, 4, 2, 3)).eval()
    maps = [torch.randn(2, 32, 6, 8), torch.randn(2, 32, 3, 4)]
    padding = torch.rand(2, 24, 32) < 0.3 if is_padded else None
    memory = MaskedTokens.from_maps(maps, padding)
    query, position = torch.randn(2, 2, 5, 32)
    reference = torch.rand(2, 5, 2, 2)

    unmasked = torch.cat([level.flatten(2) for level in maps], 2).transpose(1, 2)
    values = attention.project(unmasked, memory.valid[..., 0] == 0)
    outputs = (
        attention.read_sparsely(memory, query, position, reference),
        attention.read(values, memory.sizes, query, position, reference),
    )
    gradients = [torch.autograd.grad(x.square().sum(), attention.parameters()) for x in outputs]
    assert_close(*outputs)
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


class KeepsAll:
    """A tracker whose tracks are each frame's detections, under ids that no other frame has."""

    def track(self, data_sample):
        boxes = data_sample.pred_instances.bboxes
        ids = 1000 * data_sample.frame_id + torch.arange(len(boxes))
        return InstanceData(bboxes=boxes, instances_id=ids)


@pytest.mark.parametrize(
    ("version", "backbone"), [("v2", "pvt"), ("lite", "resnet"), ("v2", "coarse_resnet")]
)
@torch.no_grad()
def test_cached_sparse_inference_equals_the_dense_form(version, backbone):
    model = small_model(version, backbone, test_cfg=dict(score_thr=0, max_per_img=40)).eval()
    model.tracker = KeepsAll()
    images, origin = torch.randn(3, 3, *SIZE), torch.tensor([0, 8])
    meta = dict(content_box=(0, 8, 96, 64), scale_factor=(0.5, 0.25))
    frames, encoded = [labelled([], frame_id=t, **meta) for t in range(3)], []
    with model.backbone.register_forward_hook(lambda *_: encoded.append(1)):
        model(images[None], [video(*frames)], mode="predict")
    assert len(encoded) == 3

    close = dict(atol=2e-4, rtol=1e-4)
    scale, last_pixel = torch.tensor(meta["scale_factor"]), torch.tensor(SIZE[::-1]) - 1
    tracked, ids = torch.zeros(0, 2), torch.zeros(0, dtype=torch.long)
    for t, frame in enumerate(frames):
        queries = tracked.clamp(min=0).minimum(last_pixel) / 4
        pair = images[[t, t - 1]][None]
        dense = model(pair, [video(frame, frame)], mode="tensor", previous_centres=queries[None])
        moved = frame.track_displacements
        assert_close(moved.instances_id, ids)
        expected = 4 * (queries + dense.pop("displacement")[0])
        assert_close(tracked + moved.displacements * scale, expected, **close)
        assert_close(moved.previous_centres * scale + origin, tracked)

        logits = dense.pop("heatmap_logits")[0]
        is_peak = logits == torch.max_pool2d(logits, 3, 1, 1)
        ranking = logits[is_peak].sigmoid().sort(descending=True, stable=True)
        scores, best = ranking.values[:40], ranking.indices[:40]
        labels, y, x = is_peak.nonzero()[best].T
        at = {name: output[0, :, y, x].T for name, output in dense.items()}
        centres = torch.stack([x, y], 1) + at["subcell_offset"] + at["box_offset"]
        grid = 2 * (centres / torch.tensor(MAP[::-1])).clamp(0, 1) - 1
        embeddings = F.grid_sample(dense["features"], grid[None, None], align_corners=False)

        found = frame.pred_instances
        corners = (found.bboxes.view(-1, 2, 2) * scale + origin) / 4
        assert_close((found.scores, found.labels), (scores, labels))
        assert_close((corners.mean(1), corners.diff(dim=1)[:, 0]), (centres, at["size"]), **close)
        assert_close(found.embeddings, embeddings[0, :, 0].T, **close)
        tracked, ids = 4 * corners.mean(1), frame.pred_track_instances.instances_id
        assert len(tracked)


def test_embeddings_from_the_backbone_are_its_means_in_the_halves_of_each_box():
    model = small_model("lite", "resnet", test_cfg=dict(embeddings_from_backbone=True))
    y, x = torch.meshgrid(*(4 * torch.arange(side) + 2.0 for side in MAP), indexing="ij")
    positions = torch.stack([x, y])[None]  # of each cell's middle, in pixels
    found = model._embed(torch.tensor([[10.0, 8, 50, 48]]), positions, None, MAP)
    assert_close(found, torch.tensor([[30.0, 18, 30, 38]]))


def test_blank_frames_have_no_tracks():
    frames = [labelled([], frame_id=t) for t in range(2)]
    model = small_model(**{"test_cfg.score_thr": 0.99}).eval()
    model(torch.zeros(1, 2, 3, *SIZE), [video(*frames)], mode="predict")
    for frame in frames:
        assert len(frame.pred_track_instances) == len(frame.track_displacements) == 0
    assert model(torch.zeros(1, 2, 3, *SIZE), mode="tensor")["displacement"].shape == (1, 0, 2)


def test_the_explanation_has_an_arrow_for_each_track():
    arrow = dict(previous_centres=np.array([[20, 30]]), track_displacements={1: np.array([40, 0])})
    frame = Frame(np.zeros((0, 4)), np.zeros(0), np.zeros(0), heatmap=np.zeros(MAP), **arrow)
    picture = explain_frame(np.zeros((*SIZE, 3), np.uint8), frame)
    y, x = (picture != picture[0, 0]).any(2).nonzero()
    assert [x.min(), x.max(), y.mean()] == pytest.approx([20, 60, 30], abs=2)
    assert x[y == y.min()].min() > 40  # its head


def test_boxes_can_be_clipped_to_the_frame():
    model, image = small_model(test_cfg=dict(score_thr=0)).eval(), torch.randn(1, 1, 3, *SIZE)
    boxes = []
    for model.test_cfg["clip_boxes"] in (False, True):
        frame = labelled([], frame_id=0, ori_shape=(50, 80))
        boxes.append(model(image, [video(frame)], mode="predict")[0][0].pred_instances.bboxes)
    assert_close(boxes[1], torch.tensor(np.clip(boxes[0].tolist(), 0, [80, 50] * 2)).float())
    assert not torch.equal(*boxes)


def test_queries_point_from_the_clipped_previous_centre_to_the_current_one():
    frames = [labelled([(-8, 4, 32, 60), (48, 8, 80, 40)], [7, 3]), labelled([(0, 0, 9, 9)])]
    previous = [labelled([(8, 8, 24, 24), (-20, 0, 24, 80)], [5, 7]), labelled([])]
    targets = forward_targets(frames, previous, MAP, 300, NO_NOISE)
    assert targets.previous_centres[0].tolist() == [[4, 4], [3, 9]]
    assert targets.displacement[0].tolist() == [[0, 0], [1, -1]]  # the first one is gone
    assert targets.is_supervised.tolist() == [[True, True], [False, False]]
    assert targets.padding.tolist() == [[False, False], [False, True]]


def test_queries_are_jittered_and_some_doubled_without_a_loss():
    frames = [labelled([(32, 16, 72, 36)])] * 400
    targets = forward_targets(frames, frames, MAP, 300, QueryNoise())
    centres, displacement = targets.previous_centres[:, 0], targets.displacement[:, 0]
    assert_close(centres + displacement, torch.tensor([13, 6.5]).expand(400, 2))
    assert_close(centres.std(0), 0.05 * torch.tensor([10, 5]), rtol=0.15, atol=0)
    assert (~targets.padding[:, 1]).float().mean() == pytest.approx(0.1, abs=0.05)
    assert targets.is_supervised[:, 0].all() and not targets.is_supervised[:, 1].any()


@pytest.mark.parametrize("version", VERSIONS)
def test_the_displacement_loss_is_each_pairs_own_whatever_fills_the_batch(version):
    model = small_model(version, **{"train_cfg.noise": NO_NOISE._asdict()}).eval()
    three = [(8, 8, 24, 24), (40, 8, 56, 40), (60, 40, 100, 60)]
    samples = [
        video(labelled([(12, 8, 28, 32)]), labelled(three)),
        video(labelled([(40, 20, 60, 40)], content_box=(0, 8, 90, 64)), labelled([three[1]])),
    ]
    centres = [torch.tensor([[4.0, 4], [12, 6], [20, 12.5]]), torch.tensor([[12.0, 6]])]
    expected = torch.tensor([[1, 1], [0, 0], [0, 0], [0.5, 1.5]])
    images = torch.randn(2, 2, 3, *SIZE)
    alone = [
        model(pair[None], [sample], mode="tensor", previous_centres=queries[None])["displacement"]
        for pair, sample, queries in zip(images, samples, centres, strict=True)
    ]
    loss = model(images, samples, mode="loss")["loss_displacement"]
    assert_close(loss, F.l1_loss(torch.cat(alone, 1)[0], expected))


@given(st.integers(0, 2**16), st.integers(0, 2))
def test_every_cell_around_a_centre_is_given_the_same_box(seed, radius):
    corners = torch.rand(3, 2, 2, generator=torch.Generator().manual_seed(seed)) * 30
    corners = corners.cumsum(1).flatten(1) + torch.tensor([0, 0, 1, 1])
    own = detection_targets([labelled(corners.tolist())], MAP, 1, 300).objects
    gt = own.around_centres(radius)
    centres = (gt.cells + gt.subcell_offset + gt.box_offset).view(3, -1, 2)
    sizes = gt.size.view(3, -1, 2)
    boxes = 4 * torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
    assert_close(boxes, corners[:, None].expand_as(boxes), atol=1e-4, rtol=0)
    steps = gt.cells.view(3, -1, 2) - own.cells[:, None]
    assert steps.abs().max() == radius and len(steps[0].unique(dim=0)) == (2 * radius + 1) ** 2


def test_displacement_trains_only_the_tracking_branch():
    model = small_model().train()
    model(torch.randn(2, 2, 3, *SIZE), pairs(), mode="loss")["loss_displacement"].backward()
    trained = {name for name, weight in model.named_parameters() if weight.grad is not None}
    branch = ("tracking_queries.", "decoder.", "displacement_head.")
    assert trained == {name for name, _ in model.named_parameters() if name.startswith(branch)}


@pytest.mark.parametrize(("version", "precision"), [("v2", "fp32"), ("lite", "bf16")])
@pytest.mark.parametrize("samples", [pairs(), [video(labelled([]), labelled([]))] * 2])
def test_every_parameter_gets_a_gradient_also_without_objects(samples, version, precision):
    model = small_model(version, precision=precision).train()
    losses = model(torch.randn(2, 2, 3, *SIZE), samples, mode="loss")
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_previous_frame_passes_only_the_first_stage():
    model, calls = small_model(backbone="resnet"), []
    model.backbone.layer2.register_forward_hook(lambda *_: calls.append(1))
    model(torch.randn(2, 2, 3, *SIZE), pairs(), mode="loss")
    assert len(calls) == 1


def test_a_map_of_another_stride_is_refused():
    model = small_model(backbone="coarse_resnet", **{"fusion.doubles_size": False})
    with pytest.raises(InputError, match="needs a stride of 4"):
        model(torch.randn(2, 2, 3, *SIZE), pairs(), mode="loss")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("stage", "rate", "epochs", "drop", "batch", "norm", "objects", "blur"),
    [
        ("coco_person", 2e-4, 50, 40, 16, 0.1, 300, 0),
        ("crowdhuman", 2e-5, 50, 40, 16, 0.1, 500, 0),
        ("mot17_public", 2e-5, 50, 40, 8, 35, 300, 0.1),
        ("mot20_public", 2e-5, 50, 40, 8, 35, 500, 0.1),
        ("mot17_crowdhuman", 2e-4, 150, 100, 8, 35, 500, 0.1),
        ("mot20_crowdhuman", 2e-4, 150, 100, 8, 35, 500, 0.1),
    ],
)
def test_each_stage_has_the_authors_recipe(
    version, stage, rate, epochs, drop, batch, norm, objects, blur
):
    cfg = read_config(f"transcenter_{version}_{stage}")
    assert (cfg.optim_wrapper.optimizer.lr, cfg.optim_wrapper.clip_grad.max_norm) == (rate, norm)
    assert (cfg.train_cfg.max_epochs, cfg.param_scheduler[0].milestones) == (epochs, [drop])
    assert (cfg.auto_scale_lr.base_batch_size, cfg.model.train_cfg.max_objects) == (batch, objects)
    datasets = datasets_of(cfg, "train")
    sizes = image_sizes([datasets, datasets_of(cfg, "test")])
    assert set(sizes) == {(1088, 640 if version == "v2" else 608)}
    blurs = [step.prob for step in dicts_in(datasets) if step.get("type") == "dab_mm.RandomBlur"]
    assert blurs == [blur] * len(datasets)


def test_the_encoder_starts_from_its_authors_file_or_not_at_all(tmp_path):
    prefix, path = "transformer.pvt_encoder.", tmp_path / "pvt_v2_b0.pth"
    weights = cases.checkpoint("transcenter_v2_lite")["model"]
    torch.save({name.removeprefix(prefix): x for name, x in weights.items()}, path)
    config = read_config("transcenter_lite_mot17").model.backbone
    config.init_cfg.checkpoint = str(path)
    (encoder := MODELS.build(config)).init_weights()
    assert_close(encoder.layers[3][2].weight.data, weights[f"{prefix}norm4.weight"])
    with pytest.raises(InputError, match="doesn't fit"):
        MODELS.build({**config, "embed_dims": 8}).init_weights()


def augmented(frames, *steps):
    """The samples and images of `frames`, each a white picture of 60x40 with black `boxes`."""
    results = []
    for boxes, simulated in frames:
        image = np.full((40, 60, 3), 255, np.uint8)
        for left, top, right, bottom in boxes:
            image[top:bottom, left:right, 0] = 0
        results.append(
            dict(
                img=image,
                img_id=0,
                simulated=simulated,
                gt_bboxes=HorizontalBoxes(torch.tensor(boxes).float()),
                gt_bboxes_labels=np.array([(0, id) for id in range(len(boxes))]),
                gt_ignore_flags=np.zeros(len(boxes), bool),
            )
        )
    broadcast = TransformBroadcaster(transforms=list(steps), share_random_params=True)
    clip = broadcast({key: [each[key] for each in results] for key in results[0]})
    packed = TRANSFORMS.build(dict(type="dab_mm.PackTrackInputs"))(clip)
    return packed["data_samples"].video_data_samples, packed["inputs"]


LETTERBOX = dict(type="dab_mm.Letterbox", scale=(181, 80), centred=True)
WARP = dict(type="dab_mm.RandomWarp")


def test_a_centred_letterbox_has_its_odd_pixel_on_the_right():
    (frame,), _ = augmented([([(20, 10, 40, 30)], False)], LETTERBOX)
    assert frame.content_box == (30, 0, 150, 80)
    assert frame.gt_instances.bboxes.tolist() == [[70, 20, 110, 60]]


@given(st.integers(0, 2**16))
def test_a_warp_moves_picture_boxes_and_padding_together(seed):
    np.random.seed(seed)
    boxes = [(1, 1, 2, 2), (22, 15, 38, 25)]
    frames, images = augmented([(boxes, False), (boxes, False), (boxes, True)], LETTERBOX, WARP)
    assert torch.equal(images[0], images[1]) and not torch.equal(images[0], images[2])
    for frame, image, padding in zip(frames, images, padding_mask(images, frames), strict=True):
        assert frame.gt_instances.instances_ids.tolist() == [1]  # the other box is too small
        assert (image[1][padding] < 140).all() and (image[1][~padding] > 115).all()
        left, top, right, bottom = frame.gt_instances.bboxes[0].tolist()
        is_box = (image[1] > 250) & (image[0] < 128)
        is_box[: max(int(top) - 4, 0)] = is_box[:, : max(int(left) - 4, 0)] = False
        y, x = is_box.nonzero().T
        hull = [x.min(), y.min(), x.max() + 1, y.max() + 1]
        assert hull == pytest.approx([left, top, right, bottom], abs=1.5)
