"""What transformers saves, we load, and give its outputs."""

import json
from operator import truediv

import pytest
import torch
from helpers import SHARED, needs_shared, padded_batch, randomised
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close
from torchvision.ops import box_iou

import dab_mm
from dab_mm.layers.tokens import padding_mask

transformers = pytest.importorskip("transformers")

SMALL = dict(
    num_queries=10,
    encoder_layers=2,
    decoder_layers=3,
    encoder_ffn_dim=40,
    decoder_ffn_dim=48,
    encoder_attention_heads=2,
    decoder_attention_heads=4,
    id2label={0: "cat", 1: "dog", 2: "bird"},
)


def backbone_settings(kind):
    if kind == "native":
        resnet = transformers.ResNetConfig(
            embedding_size=8,
            hidden_sizes=[32, 64, 128, 256],
            depths=[1, 2, 1, 1],
            out_features=["stage4"],
        )
        return dict(backbone_config=resnet, backbone=None, use_timm_backbone=False)
    return dict(backbone="resnet50" if kind == "dc5" else "resnet18", dilation=kind == "dc5")


def saved_model(family, backbone, folder, **options):
    settings = {**SMALL, **backbone_settings(backbone), "use_pretrained_backbone": False, **options}
    if family == "detr":
        model = transformers.DetrForObjectDetection(transformers.DetrConfig(d_model=32, **settings))
    elif family == "conditional":
        config = transformers.ConditionalDetrConfig(d_model=32, **settings)
        model = transformers.ConditionalDetrForObjectDetection(config)
    else:
        config = transformers.DabDetrConfig(hidden_size=32, **settings)
        model = transformers.DabDetrForObjectDetection(config)
    randomised(model).eval().save_pretrained(folder)
    return model


@torch.no_grad()
def outputs_of_both(theirs, folder):
    ours = dab_mm.load_model(folder, device="cpu")
    batch = padded_batch()
    logits, boxes = ours(**batch)
    expected = theirs(batch["inputs"], (~padding_mask(*batch.values())).long())
    assert_close(boxes[-1], expected.pred_boxes, rtol=0, atol=1e-4)
    return ours, logits[-1], expected.logits


@pytest.mark.parametrize(
    ("family", "backbone", "options"),
    [
        ("detr", "timm", {}),
        ("detr", "native", {}),
        ("detr", "dc5", {}),
        ("conditional", "timm", {}),
        ("dab-detr", "timm", dict(temperature_height=15, temperature_width=40)),
        ("dab-detr", "native", dict(num_patterns=2, keep_query_pos=True)),
    ],
    ids=str,
)
def test_outputs(family, backbone, options, tmp_path):
    ours, logits, expected = outputs_of_both(
        saved_model(family, backbone, tmp_path, **options), tmp_path
    )
    assert_close(logits, expected, rtol=0, atol=1e-3)
    assert ours.dataset_meta["classes"] == ("cat", "dog", "bird")


def test_unused_coco_rows_count_in_the_softmax(tmp_path):
    theirs = saved_model(
        "detr", "native", tmp_path, id2label={row: f"LABEL_{row}" for row in range(91)}
    )
    ours, logits, expected = outputs_of_both(theirs, tmp_path)
    assert logits.shape[-1] == 81
    for name, category_id in dict(person=1, backpack=27, toothbrush=90).items():
        label = ours.dataset_meta["classes"].index(name)
        assert_close(logits.softmax(-1)[..., label], expected.softmax(-1)[..., category_id])


@pytest.mark.parametrize("family", ["detr", "conditional"])
def test_pickled_file_with_the_names_that_transformers_5_has_in_memory(family, tmp_path):
    theirs = saved_model(family, "timm", tmp_path)
    assert any(".o_proj" in name for name in theirs.state_dict())
    assert any("out_proj" in name for name in load_file(tmp_path / "model.safetensors"))
    (tmp_path / "model.safetensors").unlink()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    _, logits, expected = outputs_of_both(theirs, tmp_path)
    assert_close(logits, expected, rtol=0, atol=1e-3)


def test_other_backbones_are_refused_by_name(tmp_path):
    saved_model("detr", "native", tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["backbone_config"]["model_type"] = "swin"
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(dab_mm.InputError, match="its backbone is swin"):
        dab_mm.load_model(tmp_path)


@needs_shared
def test_trained_detr_on_a_photograph():
    ours = dab_mm.Detector("hf://facebook/detr-resnet-50", device="cpu", score_thr=0.9)
    theirs = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    inputs = []
    ours.model.backbone.register_forward_pre_hook(lambda _, images: inputs.extend(images))
    found = ours(min(SHARED.glob("data/coco/**/*.jpg")))
    with torch.no_grad():
        scores, ids = theirs(*inputs).logits[0].softmax(-1)[:, :-1].max(-1)
    scores, best = scores.topk(len(found))
    assert found.names == [theirs.config.id2label[id] for id in ids[best].tolist()] != []
    assert_close(torch.from_numpy(found.scores), scores, rtol=0, atol=1e-4)


@needs_shared
def test_trained_detr_on_a_wide_and_a_tall_photograph_in_one_batch():
    detector = dab_mm.Detector("hf://facebook/detr-resnet-50", device="cpu", batch_size=2)
    by_shape = sorted(SHARED.glob("data/coco/**/*.jpg"), key=lambda p: truediv(*Image.open(p).size))
    paths = by_shape[0], by_shape[-1]
    for together, alone in zip(detector(paths), map(detector, paths), strict=True):
        boxes = alone.boxes[alone.scores > 0.9], together.boxes[together.scores > 0.7]
        assert box_iou(*map(torch.from_numpy, boxes)).amax(1).min() > 0.8
