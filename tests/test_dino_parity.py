"""With the same weights, our DINO and Deformable DETRs compute what MMDetection's do."""

import pytest
import torch
from helpers import build, losses_and_gradients, padded_batch, randomised
from mmdet.models import SwinTransformer
from mmdet.models.losses import QualityFocalLoss, VarifocalLoss
from stock_deformable import CONFIGS, DINO, PLAIN, REFINE, SWIN, TWO_STAGE, full_size, pair, small
from test_graphs import Transfers
from test_stock_parity import QUALITY_FOCAL, assert_same_training
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou

from dab_mm import InputError, detection
from dab_mm.config_files import read_config

SIZES = (64, 96), (80, 50)
slow = pytest.mark.slow


@pytest.fixture
def same_noise(monkeypatch):
    """Makes a random draw depend only on its shape, so that both models get the same ones."""

    def rand_like(like, dtype=None):
        return torch.rand(like.shape, generator=torch.Generator().manual_seed(1))

    def randint_like(like, *bounds, **named):
        if like.dim() == 1:  # new labels, of which stock draws fewer than we do
            return torch.ones_like(like)
        return (rand_like(like).flip(0) < 0.5).to(like)

    monkeypatch.setattr(torch, "rand_like", rand_like)
    monkeypatch.setattr(torch, "randint_like", randint_like)


@torch.no_grad()
def assert_same_inference(ours, stock, batch):
    assert_close(ours.eval()(**batch), stock.eval()(**batch), rtol=1e-4, atol=1e-4)
    found, expected = (
        [sample.pred_instances.to_dict() for sample in model(**batch, mode="predict")]
        for model in (ours, stock)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-3)


QUICK = PLAIN, REFINE, TWO_STAGE, DINO, SWIN


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=slow) for name in sorted(CONFIGS)]
)
def test_outputs_losses_and_gradients(name, same_noise):
    torch.manual_seed(1)  # with 0, rounding decides the sign of one ReLU's input, and its gradient
    stock, ours = pair(small(name))
    for part in (ours, ours.backbone, ours.encoder, ours.decoder, ours.bbox_head):
        assert type(part).__module__.startswith("dab_mm")
    batch = padded_batch(SIZES)
    assert_same_training(ours, stock, batch)
    assert_same_inference(ours, stock, batch)


@pytest.mark.parametrize(
    ("name", "settings", "box_counts"),
    [
        (DINO, {}, (0, 14)),
        (DINO, {"bbox_head.loss_cls": QUALITY_FOCAL}, (3, 2)),
        pytest.param(
            DINO, {"dn_cfg.group_cfg": dict(dynamic=False, num_groups=4)}, (9, 2), marks=slow
        ),
        pytest.param(TWO_STAGE, {"with_box_refine": False}, (3, 2), marks=slow),
        pytest.param(TWO_STAGE, {}, (0, 0), marks=slow),
        pytest.param(REFINE, {"bbox_head.num_reg_fcs": 1}, (0, 14), marks=slow),
    ],
    ids=str,
)
def test_other_settings_and_box_counts(name, settings, box_counts, same_noise):
    stock, ours = pair(small(name, **settings))
    assert_same_training(ours, stock, padded_batch(SIZES, box_counts))


def test_dino_without_any_box():
    stock, ours = pair(small(DINO))
    batch = padded_batch(SIZES, (0, 0))
    losses, gradients = losses_and_gradients(ours, batch)
    expected = {name: loss.sum() for name, loss in stock.train()(**batch, mode="loss").items()}
    assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("name", [pytest.param(TWO_STAGE, marks=slow), DINO])
def test_tokens_at_the_edge_and_in_the_padding_are_blank(name):
    """Of 50 cells, the outermost lie exactly on the bound. Every token is chosen."""
    batch = padded_batch([(16, 400), (16, 440)], (0, 0))
    stock, ours = pair(small(name, num_queries=2 * 55 + 28 + 14 + 7))
    with torch.no_grad():
        assert_close(ours.eval()(**batch), stock.eval()(**batch), rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("name", "our_name"),
    [
        (PLAIN, "deformable_detr_r50"),
        (REFINE, "deformable_detr_r50_refine"),
        (TWO_STAGE, "deformable_detr_r50_two_stage"),
        (DINO, "dino_r50"),
    ],
)
def test_our_configs_are_the_stock_models_at_full_size(name, our_name, same_noise, request):
    # Among so many ReLUs, float32's rounding would decide the sign of some input.
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    stock_cfg, cfg = full_size(name), read_config(our_name)
    stock, ours = build(stock_cfg).double(), build(cfg)
    stock.level_embed.data.normal_()
    for part in (stock.encoder, stock.decoder, stock.bbox_head):
        randomised(part)
    ours.load_state_dict(stock.state_dict())
    batch = padded_batch([(160, 256), (200, 192)], num_classes=80)
    ours.train = lambda mode=True: torch.nn.Module.train(ours, False)  # no dropout
    assert_same_training(ours, stock, batch)
    assert cfg.optim_wrapper.optimizer == stock_cfg.optim_wrapper.optimizer
    assert cfg.optim_wrapper.paramwise_cfg == stock_cfg.optim_wrapper.paramwise_cfg
    assert cfg.train_cfg == stock_cfg.train_cfg
    assert cfg.model.test_cfg == stock_cfg.model.test_cfg


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow) for name in (REFINE, TWO_STAGE)] + [PLAIN, DINO]
)
def test_training_starts_from_the_same_distribution(name):
    cfg = small(name)
    stock, ours = build(cfg), build(cfg, type=f"dab_mm.{cfg.model.type}")
    stock.init_weights()
    ours.init_weights()
    for key, expected in stock.state_dict().items():
        found = ours.state_dict()[key]
        if "branches" in key and expected.unique().numel() <= 2:
            assert_close(found, expected, msg=key)
        elif expected.dim() == 2:
            assert_close(found.std(), expected.std(), rtol=0.15, atol=0, msg=key)


@pytest.mark.parametrize("name", [PLAIN, TWO_STAGE, DINO])
def test_the_device_is_read_once_in_training_and_never_before_the_head(name):
    cfg = small(name, **{"bbox_head.loss_cls": QUALITY_FOCAL})
    model, batch = build(cfg, type=f"dab_mm.{cfg.model.type}"), padded_batch(SIZES)
    with Transfers() as transfers:
        model.train()(**batch, mode="loss")
    assert transfers.reads == ["cpu"]
    with Transfers() as transfers, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # it refuses meta
        outputs = model.eval().to("meta")(batch["inputs"].to("meta"), batch["data_samples"])
    assert transfers.uploads == transfers.reads == [] and outputs[0].is_meta


@pytest.mark.parametrize("name", ["deformable_detr_r50_two_stage", "dino_r50"])
def test_bfloat16_on_an_image_with_fewer_tokens_than_queries(name):
    cfg = small(DINO if name == "dino_r50" else TWO_STAGE, precision="bf16", num_queries=900)
    model = randomised(build(cfg, type=read_config(name).model.type))
    batch = padded_batch([(40, 48), (48, 33)])
    _, gradients = losses_and_gradients(model, batch)
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert len(model.eval()(**batch, mode="predict")[0].pred_instances) == 12


@pytest.mark.parametrize("head", ["DABDETRHead", "DINOHead"])
def test_our_head_in_stock_dino_says_what_fits(head):
    with pytest.raises(InputError, match=r'set model\.type="dab_mm\.DINO"'):
        build(small(DINO, **{"bbox_head.type": f"dab_mm.{head}"}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bbox_head.type": "dab_mm.DABDETRHead"}, r"takes dab_mm\.DINOHead"),
        ({"bbox_head.type": "mmdet.DINOHead"}, r"takes dab_mm\.DINOHead"),
        ({"as_two_stage": False}, "as_two_stage=True"),
        ({"num_feature_levels": 5}, "num_levels=4"),
        ({"dn_cfg.group_cfg.dynamic": False}, "needs num_groups"),
    ],
    ids=str,
)
def test_settings_that_do_not_fit_dino(settings, message):
    with pytest.raises(InputError, match=message):
        build(small(DINO, **settings), type="dab_mm.DINO")


@pytest.mark.parametrize("activated", [False, True])
def test_quality_focal_loss(activated):
    pred = torch.rand(9, 3).requires_grad_()
    labelled, weight = (torch.arange(9) % 4, torch.rand(9)), torch.rand(9)
    for target in (labelled, torch.rand(9, 3).round(decimals=1) * (torch.rand(9, 3) < 0.5)):
        found, expected = (
            kind(beta=1.5, loss_weight=3, activated=activated)(pred, target, weight, 4)
            for kind in (detection.QualityFocalLoss, QualityFocalLoss)
        )
        assert_close(found, expected)
        assert_close(torch.autograd.grad(found, pred), torch.autograd.grad(expected, pred))


def test_varifocal_loss_aims_at_the_matched_boxs_iou():
    head = detection.DINOHead(
        **{
            **{k: v for k, v in small(DINO).model.bbox_head.items() if k != "type"},
            "loss_cls": dict(type="VarifocalLoss"),
            "train_cfg": small(DINO).model.train_cfg,
        }
    )
    (sample,) = padded_batch([(100, 100)], [1])["data_samples"]
    sample.gt_instances.bboxes[0] = torch.tensor([10.0, 20, 60, 80])
    logits, boxes = torch.randn(2, 3), torch.tensor([[0.9, 0.9, 0.1, 0.1], [0.4, 0.5, 0.5, 0.5]])
    target = torch.zeros(2, 3)
    iou = box_iou(100 * box_convert(boxes[1:], "cxcywh", "xyxy"), sample.gt_instances.bboxes)
    target[1, sample.gt_instances.labels] = iou[0]
    losses = head.loss_by_feat(logits[None, None], boxes[None, None], [sample])
    assert_close(losses["loss_cls"], VarifocalLoss(reduction="sum")(logits, target))


@pytest.mark.parametrize("size", [(3, 5), (48, 96), (77, 130)], ids=str)
@pytest.mark.parametrize("window_size", [3, 4])
def test_swin_at_sizes_that_fill_its_windows_or_do_not(size, window_size):
    settings = dict(embed_dims=4, depths=[2, 3, 2], num_heads=[1, 2, 4], out_indices=(0, 2))
    stock, ours = (
        kind(**settings, window_size=window_size, drop_path_rate=0)
        for kind in (SwinTransformer, detection.SwinTransformer)
    )
    ours.load_state_dict(randomised(stock).state_dict())
    images = torch.randn(2, 3, *size)
    assert_close(ours(images), stock(images), rtol=1e-4, atol=1e-4)
