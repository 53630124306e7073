"""Our parts and our weights in MMDetection's detectors: each cell of the manual's table."""

import copy
import re
from functools import cache

import pytest
import torch
from helpers import (
    ROOT,
    build,
    padded_batch,
    randomised,
    shrunk,
    small_config,
    stock_config,
)
from mmdet.apis import init_detector, init_track_model
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.hub import get_config
from torch.testing import assert_close

from dab_mm import InputError, load_model
from dab_mm.checkpoints import native
from dab_mm.cli import main
from dab_mm.config_files import read_config

CLASSES = ("circle", "square", "triangle")
CONFIGS = {
    "DETR": "detr/detr_r50_8xb2-150e_coco",
    "ConditionalDETR": "conditional_detr/conditional-detr_r50_8xb2-50e_coco",
    "DABDETR": "dab_detr/dab-detr_r50_8xb2-50e_coco",
    "DeformableDETR": "deformable_detr/deformable-detr_r50_16xb2-50e_coco",
    "DINO": "dino/dino-4scale_r50_8xb2-12e_coco",
    "RetinaNet": "retinanet/retinanet_r50_fpn_1x_coco",
}
# For a row of parts that fit nowhere, the settings that each is tried with.
TRANSFORMER_PARTS = {
    "an encoder": {
        "encoder": "TransformerEncoder",
        "decoder": "AnchorRefineDecoder",
        "encoder.layer_cfg": "EncoderLayer",
        "decoder.layer_cfg": "DETRDecoderLayer",
    },
    "an attention": {
        "decoder.layer_cfg.self_attn_cfg": "MultiheadAttention",
        "encoder.layer_cfg.ffn_cfg": "FFN",
        "positional_encoding": "SinePositionalEncoding",
    },
}


def cells():
    text = (ROOT / "docs/extending.md").read_text().replace("`", "")
    lines = re.search(r"^\| Part \|.*?\n\n", text, re.DOTALL | re.MULTILINE)[0].strip().split("\n")
    (_, *detectors), _, *rows = ([cell.strip() for cell in x.split("|")[1:-1]] for x in lines)
    for parts, *answers in rows:
        for detector, answer in zip(detectors, answers, strict=True):
            yield parts.split(",")[0], detector, answer


@cache
def _narrow(detector):
    """A narrow backbone and one layer. The transformer keeps its width, which stock code fixes."""
    model = get_config(f"mmdet::{CONFIGS[detector]}.py").model
    model.backbone.update(depth=18, base_channels=16, init_cfg=None)
    model.neck.in_channels = [channels // 16 for channels in model.neck.in_channels]
    model.bbox_head.num_classes = 3
    if detector == "RetinaNet":
        model.bbox_head.update(stacked_convs=1, feat_channels=16)
        return model
    model.num_queries = model.test_cfg.max_per_img = 6
    for part in (model.encoder, model.decoder):
        part.num_layers, part.layer_cfg.ffn_cfg.feedforward_channels = 1, 8
    if detector == "DINO":
        model.dn_cfg.group_cfg.num_dn_queries = 4
    return model


def narrow(detector):
    return Config(dict(model=copy.deepcopy(_narrow(detector))))


def with_part(part, detector):
    cfg = narrow(detector)
    model = cfg.model
    if part == "ResNet":
        model.backbone.type = "dab_mm.ResNet"
    elif part == "DINOv2":
        dinov2 = dict(embed_dims=8, num_heads=2, num_layers=1, out_indices=(0,))
        backbones = [dict(dinov2, type="dab_mm.DINOv2")]
        model.backbone = dict(type="dab_mm.FrozenBackbones", backbones=backbones)
        model.neck.in_channels = [8]
        if detector == "RetinaNet":
            model.neck.update(start_level=0, num_outs=3)
            model.bbox_head.anchor_generator.strides = [16, 32, 64]
    elif part == "TopDownNeck":
        model.neck = dict(type=f"dab_mm.{part}", in_channels=model.neck.in_channels)
        model.neck.out_channels = 256
        if detector == "RetinaNet":
            model.bbox_head.anchor_generator.strides = [4, 8, 16, 32, 64]
    else:
        model.bbox_head.type = f"dab_mm.{part}"
    return cfg


@pytest.mark.parametrize(("part", "detector"), [c[:2] for c in cells() if c[2] == "yes"])
def test_a_part_that_fits_trains_and_predicts(part, detector):
    model = MODELS.build(with_part(part, detector).model)
    model.init_weights()
    batch = padded_batch(sizes=((64, 96), (80, 48)))
    for sample in batch["data_samples"]:
        sample.set_metainfo(dict(pad_shape=sample.batch_input_shape))
    assert type(model).__module__.startswith("mmdet.")
    assert any(type(module).__name__ == part for module in model.modules())
    assert any(type(module).__module__.startswith("dab_mm.") for module in model.children())
    loss, _ = model.parse_losses(model(**batch, mode="loss"))
    loss.backward()
    assert loss.isfinite()
    with torch.no_grad():
        found = model.eval()(**batch, mode="predict")
    assert len(found) == 2 and all(s.pred_instances.bboxes.isfinite().all() for s in found)


@pytest.mark.parametrize("detector", ["DETR", "ConditionalDETR"])
def test_a_head_that_fits_gives_the_stock_heads_results(detector):
    """`test_stock_parity.py` has DAB-DETR's."""
    stock = randomised(build(narrow(detector))).eval()
    mixed = build(with_part(f"{detector}Head", detector)).eval()
    mixed.load_state_dict(stock.state_dict())
    batch = padded_batch()
    with torch.no_grad():
        assert_close(mixed(**batch, mode="loss"), stock(**batch, mode="loss"), rtol=1e-4, atol=1e-5)
        assert_close(predictions(mixed, batch), predictions(stock, batch), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def predictions(model, batch):
    return [sample.pred_instances.to_dict() for sample in model(**batch, mode="predict")]


@pytest.mark.parametrize(("row", "detector"), [c[:2] for c in cells() if c[2] == "no"])
def test_a_part_that_does_not_fit_says_so(row, detector):
    for place, part in TRANSFORMER_PARTS.get(row, {"bbox_head": row}).items():
        cfg = narrow(detector)
        cfg.merge_from_dict({f"model.{place}.type": f"dab_mm.{part}"})
        with pytest.raises(InputError, match=f"{part} doesn't fit into MMDetection's {detector},"):
            build(cfg)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Our DETR with unused classes, as a fine-tuning saves it and as `convert` writes it."""
    folder, cfg = tmp_path_factory.mktemp("converted"), small_config("detr_r50")
    weights = randomised(build(cfg)).state_dict() | {"bbox_head.unused_classes": torch.randn(2, 33)}
    contents = dict(meta=dict(dataset_meta=dict(classes=CLASSES)), state_dict=weights)
    native.make_native(contents, cfg.to_dict())
    torch.save(contents, folder / "trained.pth")
    main(["convert", str(folder / "trained.pth"), str(folder / "converted.pth")])
    return folder / "converted.pth"


def stock_detr():
    cfg = shrunk(stock_config("DETR"))
    cfg.model.encoder.num_layers = cfg.model.decoder.num_layers = 2
    return cfg


def test_our_detr_keeps_its_unused_classes_through_any_loader(converted):
    batch = padded_batch()
    expected = predictions(load_model(converted.with_name("trained.pth")), batch)
    for model in (
        load_model(converted),
        init_detector(small_config("detr_r50"), str(converted), device="cpu"),
    ):
        assert model.bbox_head.unused_classes.shape == (2, 33)
        assert_close(predictions(model, batch), expected)


def test_a_converted_detr_loads_in_stock_detr(converted):
    batch, ours = padded_batch(), load_model(converted)
    ours.bbox_head.unused_classes = None
    strict = build(stock_detr()).eval()
    strict.load_state_dict(torch.load(converted, weights_only=True)["state_dict"])
    for model in (strict, load_model(converted, stock_detr())):
        assert type(model).__module__.startswith("mmdet.")
        assert_close(predictions(model, batch), predictions(ours, batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("detector", ["stock", "ours"])
def test_a_converted_detr_runs_in_bytetrack(detector, converted, moving_shapes, tmp_path):
    cfg = read_config("examples/bytetrack_dab_detr")
    cfg.model.detector = (stock_detr() if detector == "stock" else small_config("detr_r50")).model
    cfg.model.tracker.update(score_thr=0, birth_thr=0)
    cfg.test_dataloader.num_workers = 0
    cfg.dump(tmp_path / "bytetrack.py")
    model = init_track_model(cfg, detector=str(converted), device="cpu")
    assert_close(model.detector.bbox_head.fc_cls.bias, load_model(converted).bbox_head.fc_cls.bias)

    flags = ["--data", str(moving_shapes), "--work-dir", str(tmp_path), "--short-side=64"]
    main(["test", str(tmp_path / "bytetrack.py"), str(converted), *flags])
    assert (tmp_path / "results/c.txt").read_text()
    log = next(tmp_path.glob("*/*.log")).read_text()
    assert ("no place for the checkpoint's unused classes" in log) == (detector == "stock")
