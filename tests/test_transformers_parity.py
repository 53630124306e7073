"""What transformers saves, we load, and give its outputs."""

import json
from operator import truediv

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, padded_batch, randomised
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou

import dab_mm
from dab_mm.checkpoints.backbone import PretrainedBackbone
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.commands.describing import describe
from dab_mm.config_files import read_config
from dab_mm.layers.tokens import padding_mask
from dab_mm.training.config import Options, final_config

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
TWO_STAGE = dict(with_box_refine=True, two_stage=True, two_stage_num_proposals=14)


def backbone_settings(kind, stages=(4,)):
    if kind == "native":
        resnet = transformers.ResNetConfig(
            embedding_size=8,
            hidden_sizes=[32, 64, 128, 256],
            depths=[1, 2, 1, 1],
            out_features=[f"stage{stage}" for stage in stages],
        )
        return dict(backbone_config=resnet, backbone=None, use_timm_backbone=False)
    return dict(backbone="resnet50" if kind == "dc5" else "resnet18", dilation=kind == "dc5")


def saved_model(family, backbone, folder, **options):
    is_pyramid = family == "deformable" and options.get("num_feature_levels") != 1
    resnet = backbone_settings(backbone, (2, 3, 4) if is_pyramid else (4,))
    settings = {**SMALL, **resnet, "use_pretrained_backbone": False, **options}
    if family == "deformable":
        config = transformers.DeformableDetrConfig(d_model=64, **settings)
        model = transformers.DeformableDetrForObjectDetection(config)
    elif family == "detr":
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
        ("deformable", "native", dict(encoder_n_points=2, decoder_n_points=3)),
        ("deformable", "native", dict(with_box_refine=True, num_feature_levels=5)),
        pytest.param("deformable", "timm", TWO_STAGE, marks=pytest.mark.slow),
        pytest.param("deformable", "dc5", dict(num_feature_levels=1), marks=pytest.mark.slow),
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


def test_two_stages_still_rank_by_the_first_row_which_coco_leaves_unused(tmp_path):
    labels = {row: f"LABEL_{row}" for row in range(91)}
    theirs = saved_model("deformable", "native", tmp_path, id2label=labels, **TWO_STAGE)
    ours, logits, expected = outputs_of_both(theirs, tmp_path)
    assert logits.shape[1:] == (14, 80)
    label = ours.dataset_meta["classes"].index("backpack")
    assert_close(logits[..., label], expected[..., 27], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, TWO_STAGE], ids=str)
def test_deformable_detr_in_each_command(options, shapes, moving_shapes, tmp_path):
    theirs = saved_model("deformable", "native", folder := tmp_path / "theirs", **options)
    transformers.DeformableDetrImageProcessorPil(size=64, max_size=96).save_pretrained(folder)
    main(["convert", str(folder), str(tmp_path / "ours.pth")])
    outputs_of_both(theirs, tmp_path / "ours.pth")
    image, footage = shapes / "images/val_0.png", moving_shapes / "val/c"
    steps = ["--cfg-options", "train_cfg.max_iters=2"]
    for words in [
        ["detect", folder, image, "--explain", "--score-thr=0", "--out", tmp_path / "detect"],
        ["track", folder, footage, "--out", tmp_path / "track"],
        ["export", folder, tmp_path / "model.onnx"],
        ["train", folder, "--data", shapes, "--work-dir", tmp_path / "train", *steps],
    ]:
        main(list(map(str, words)))
    assert dab_mm.load_model(tmp_path / "train/best.pth").bbox_head.num_classes == 3


@pytest.mark.slow
def test_the_test_tool_takes_deformable_detr_at_full_size(shapes, tmp_path):
    labels = dict(enumerate(["circle", "square", "triangle"]))
    config = transformers.DeformableDetrConfig(id2label=labels)
    transformers.DeformableDetrForObjectDetection(config).save_pretrained(tmp_path / "theirs")
    words = ["test", "deformable_detr_r50", tmp_path / "theirs", "--data", shapes]
    words += ["--short-side=64", "--work-dir", tmp_path / "test", "--out", tmp_path / "out.pkl"]
    main([*map(str, words), "--cfg-options", "model.neck.bias=True"])
    assert (tmp_path / "out.pkl").exists()


@pytest.mark.parametrize("family", ["detr", "conditional", "deformable"])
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


@pytest.fixture(scope="module")
def small_detr(tmp_path_factory):
    torch.manual_seed(0)
    return saved_model("detr", "native", tmp_path_factory.mktemp("detr"))


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@torch.no_grad()
def boxes_by_transformers(model, processor, image):
    """In pixels, best first. How the processor encodes a training box shows what a share is of."""
    whole = dict(bbox=[0, 0, *image.size], category_id=0, area=1, iscrowd=0)
    batch = processor(image, dict(image_id=0, annotations=[whole]), return_tensors="pt")
    picture_share = batch.pop("labels")[0]["boxes"][0, 2:]
    outputs = model(**batch)
    order = outputs.logits[0].softmax(-1)[:, :-1].amax(1).argsort(descending=True)
    corners = box_convert(outputs.pred_boxes[0, order], "cxcywh", "xyxy") / picture_share.repeat(2)
    return (corners.clamp(0, 1) * torch.tensor(image.size * 2)).numpy()


PADDED = dict(
    size=dict(max_height=64, max_width=96),
    pad_size=dict(height=96, width=128),
    image_mean=[0.5, 0.4, 0.3],
    image_std=[0.5, 0.6, 0.7],
)


@pytest.mark.parametrize(
    "settings",
    [
        PADDED,
        dict(PADDED, do_pad=False, resample=3),
        dict(size=dict(shortest_edge=60, longest_edge=150), image_mean=0.5, image_std=0.25),
        dict(size=dict(height=70, width=50), rescale_factor=1 / 128),
        dict(do_resize=False, do_normalize=False, do_convert_annotations=True),
        dict(size=60, max_size=72, do_rescale=False, image_mean=[99] * 3, image_std=[50] * 3),
    ],
    ids=str,
)
def test_a_fine_tunes_own_processor_is_followed(settings, small_detr, tmp_path):
    small_detr.save_pretrained(tmp_path)
    processor = transformers.DetrImageProcessorPil(**settings)
    processor.save_pretrained(tmp_path)
    detector = dab_mm.Detector(tmp_path, device="cpu")
    for image in (noise(100, 150), noise(150, 100)):
        expected = boxes_by_transformers(small_detr, processor, image)
        np.testing.assert_allclose(detector(image).boxes, expected, atol=0.02)


def test_a_nested_processor_is_kept_in_converting_explaining_and_exporting(small_detr, tmp_path):
    small_detr.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    (tmp_path / "processor_config.json").write_text(json.dumps(dict(image_processor=PADDED)))
    main(["convert", str(tmp_path), str(tmp_path / "ours.pth")])
    detector, image = dab_mm.Detector(tmp_path / "ours.pth", device="cpu"), noise(100, 150)
    found = detector(image)
    processor = transformers.DetrImageProcessorPil.from_pretrained(tmp_path)
    expected = boxes_by_transformers(small_detr, processor, image)
    np.testing.assert_allclose(found.boxes, expected, atol=0.02)

    # The last layer's box is drawn in red, and then covered by the detection's in white.
    blue, green, red = detector.explain(found)[:, :480].astype(int).transpose(2, 0, 1)
    assert ((red > 150) & (green < 60) & (blue < 30)).sum() < 50

    preprocessing = json.loads(describe(detector.model).to_metadata()["preprocessing"])
    assert preprocessing["canvas"] == dict(size=[128, 96], boxes_on_canvas=True)
    assert preprocessing["mean"] == [127.5, 102, 76.5]


def test_the_test_tool_follows_the_processor_or_refuses(small_detr, shapes, tmp_path):
    small_detr.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PADDED))
    own = dab_mm.load_model(tmp_path).cfg
    cfg = final_config(read_config("detr_r50"), Options(data=shapes), read_checkpoint(tmp_path))
    assert cfg.model.data_preprocessor == own.model.data_preprocessor
    assert cfg.test_dataloader.dataset.pipeline == own.test_dataloader.dataset.pipeline

    own.model.data_preprocessor = read_config("detr_r50").model.data_preprocessor
    with pytest.raises(dab_mm.InputError, match="boxes_on_canvas is True in the file"):
        dab_mm.load_model(tmp_path, own)


def test_the_default_processor_changes_nothing(small_detr, tmp_path):
    small_detr.save_pretrained(tmp_path)
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    found, ours = read_checkpoint(tmp_path).config, read_config("detr_r50").to_dict()
    assert found["test_dataloader"] == ours["test_dataloader"]
    assert found["model"]["data_preprocessor"] == ours["model"]["data_preprocessor"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"size": {"longest_edge": 64}}', "its size is"),
        ('{"image_processor_type": "ViTImageProcessor"}', "ViTImageProcessor"),
        ('{"image_mean": [0, 0]}', "can't be reproduced"),
        ("{", "preprocessor_config.json is not JSON"),
    ],
)
def test_a_processor_that_we_cannot_follow(text, message, small_detr, tmp_path):
    small_detr.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(dab_mm.InputError, match=message):
        dab_mm.load_model(tmp_path)


@pytest.mark.parametrize(
    ("kind", "message"), [("DetrModel", "no classifier"), ("DetrForSegmentation", "segmentation")]
)
def test_a_folder_without_a_detector_still_gives_its_backbone(kind, message, small_detr, tmp_path):
    small_detr.save_pretrained(tmp_path / "detector")
    backbone = dab_mm.load_model(tmp_path / "detector", device="cpu").backbone
    settings = {**SMALL, **backbone_settings("native"), "use_pretrained_backbone": False}
    settings["backbone_config"].out_features = [f"stage{stage}" for stage in (1, 2, 3, 4)]
    settings["encoder_attention_heads"] = 8
    theirs = getattr(transformers, kind)(transformers.DetrConfig(d_model=128, **settings))
    theirs.save_pretrained(tmp_path / "other")
    with pytest.raises(dab_mm.InputError, match=message):
        dab_mm.load_model(tmp_path / "other")
    PretrainedBackbone(str(tmp_path / "other"))(backbone)
    assert_close(backbone.conv1.weight, next(x for x in theirs.parameters() if x.shape[-1] == 7))


def test_shards(small_detr, tmp_path):
    small_detr.save_pretrained(tmp_path, max_shard_size="300KB")
    _, logits, expected = outputs_of_both(small_detr, tmp_path)
    assert_close(logits, expected, rtol=0, atol=1e-3)
    (shard := min(tmp_path.glob("model-*"))).unlink()
    with pytest.raises(dab_mm.InputError, match=shard.name):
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
