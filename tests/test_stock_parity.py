"""With the same weights, we compute what MMDetection does."""

import pytest
import torch
from helpers import (
    assert_same_gradients,
    build,
    losses_and_gradients,
    padded_batch,
    randomised,
    shrunk,
    stock_config,
)
from torch.testing import assert_close

from dab_mm.config_files import read_config

QUALITY_FOCAL = dict(_delete_=True, type="QualityFocalLoss", use_sigmoid=True)
VARIANTS = [
    ("DABDETR", {}),
    ("DABDETR", {"num_patterns": 2}),
    ("DABDETR", {"decoder.query_scale_type": "cond_scalar"}),
    ("DABDETR", {"decoder.query_scale_type": "fix_elewise"}),
    ("DABDETR", {"decoder.with_modulated_hw_attn": False}),
    ("DABDETR", {"decoder.with_modulated_hw_attn": False, "decoder.query_dim": 2}),
    ("DABDETR", {"decoder.layer_cfg.cross_attn_cfg.keep_query_pos": True}),
    ("DABDETR", {"bbox_head.loss_cls": QUALITY_FOCAL}),
    ("DETR", {}),
    ("ConditionalDETR", {}),
]


def small(family, **settings):
    if family == "ConditionalDETR":  # stock's works only with 256 channels
        cfg = stock_config(family)
        cfg.model.encoder.num_layers = cfg.model.decoder.num_layers = 2
        cfg.model.backbone.base_channels, cfg.model.neck.in_channels = 8, [256]
        cfg.model.num_queries = 12
        for part in (cfg.model.encoder, cfg.model.decoder):
            part.layer_cfg.ffn_cfg.feedforward_channels = 48
        return cfg
    return shrunk(stock_config(family), **settings)


def pair(cfg):
    stock, ours = randomised(build(cfg)), build(cfg, type=f"dab_mm.{cfg.model.type}")
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def assert_same_training(ours, stock, batch, tolerance=1e-3):
    losses, gradients = losses_and_gradients(ours, batch)
    stock_losses, stock_gradients = losses_and_gradients(stock, batch)
    stock_losses = {name: loss.sum() for name, loss in stock_losses.items()}  # some have shape [1]
    assert_close(losses, stock_losses, rtol=1e-4, atol=1e-5)
    assert_same_gradients(gradients, stock_gradients, tolerance)


@pytest.mark.parametrize(("family", "settings"), VARIANTS, ids=str)
def test_losses_and_gradients(family, settings):
    stock, ours = pair(small(family, **settings))
    assert_same_training(ours, stock, padded_batch())


@pytest.mark.parametrize("family", ["DABDETR", "DETR", "ConditionalDETR"])
@pytest.mark.parametrize("box_counts", [(0, 0), (0, 4), (20, 1)], ids=str)
def test_images_with_no_boxes_or_more_boxes_than_queries(family, box_counts):
    stock, ours = pair(small(family))
    assert_same_training(ours, stock, padded_batch(box_counts=box_counts))


@pytest.mark.parametrize("family", ["DABDETR", "DETR", "ConditionalDETR"])
def test_detections(family):
    stock, ours = pair(small(family))
    batch = padded_batch()
    with torch.no_grad():
        found, expected = (
            [sample.pred_instances.to_dict() for sample in model.eval()(**batch, mode="predict")]
            for model in (ours, stock)
        )
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_our_config_is_the_stock_model_at_full_size():
    stock, ours = build(stock_config("DABDETR")), build(read_config("dab_detr_r50"))
    randomised(stock.bbox_head)
    ours.load_state_dict(stock.state_dict())
    assert_same_training(ours, stock, padded_batch(num_classes=80))


def test_our_head_in_the_stock_detector():
    stock = randomised(build(shrunk(stock_config("DABDETR"))))
    mixed = build(shrunk(read_config("examples/head_in_stock_detector")))
    mixed.load_state_dict(stock.state_dict())
    assert type(mixed) is type(stock)
    assert type(mixed.bbox_head).__module__.startswith("dab_mm")
    batch = padded_batch()
    assert_same_training(mixed, stock, batch)
    assert len(mixed.eval()(**batch, mode="predict")[0].pred_instances) == 12


@pytest.mark.parametrize(
    "settings",
    [
        {"bbox_head.type": "mmdet.DABDETRHead", "backbone.type": "mmdet.ResNet"},
        {"positional_encoding.type": "mmdet.SinePositionalEncoding"},
        {"encoder.layer_cfg.self_attn_cfg.type": "mmengine.MultiheadAttention"},
    ],
    ids=str,
)
def test_stock_parts_in_our_detector(settings):
    stock = randomised(build(shrunk(stock_config("DABDETR"))))
    mixed = build(shrunk(stock_config("DABDETR"), **settings), type="dab_mm.DABDETR")
    mixed.load_state_dict(stock.state_dict())
    assert_same_training(mixed, stock, padded_batch())
