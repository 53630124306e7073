"""The authors' own outputs, and DETR's trained weights on real images."""

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, padded_batch
from reference import cases

import dab_mm
from dab_mm.commands.running import test as run_test
from dab_mm.config_files import read_config
from dab_mm.data.config_parts import inference_size
from dab_mm.training.config import Options

# COCO numbers its 80 classes from 1 to 90.
COCO_IDS = [id for id in range(1, 91) if id not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def saved(name, folder, keep=("model", "args", "epoch")):
    checkpoint = cases.checkpoint(name)
    torch.save({key: checkpoint[key] for key in keep}, folder / "authors.pth")
    return folder / "authors.pth"


def assert_reference_outputs(model, name):
    samples = padded_batch(cases.IMAGE_SIZES)["data_samples"]
    with torch.no_grad():
        logits, boxes = model(cases.batch(), samples, mode="tensor")
    expected = cases.outputs(name)
    np.testing.assert_allclose(logits[-1], expected["logits"][..., COCO_IDS], atol=1e-3, rtol=0)
    np.testing.assert_allclose(boxes, expected["boxes"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"dab_detr_r50{end}"
            for end in ("", "_dc5_3patterns", "_scalar_keep_pos", "_fixed_unshared")
        ),
        "conditional_detr_r50",
        "dab_deformable_detr_r50",
    ],
)
def test_authors_checkpoint_gives_their_outputs(name, tmp_path):
    model = dab_mm.load_model(saved(name, tmp_path), device="cpu")
    assert_reference_outputs(model, name)


def test_file_without_options_needs_a_config(tmp_path):
    name = "dab_detr_r50_dc5_3patterns"
    path = saved(name, tmp_path, keep=["model"])
    with pytest.raises(dab_mm.InputError, match=r"DC5.*Give a config"):
        dab_mm.load_model(path)
    assert_reference_outputs(dab_mm.load_model(path, name, device="cpu"), name)


def test_dc5_weights_are_refused_by_a_stride_32_config(tmp_path):
    path = saved("dab_detr_r50_dc5_3patterns", tmp_path)
    with pytest.raises(dab_mm.InputError, match="dc5 is True in the file and False in the config"):
        dab_mm.load_model(path, "dab_detr_r50_3patterns")


@pytest.mark.slow
@needs_shared
def test_trained_detr_has_its_known_ap(tmp_path):
    options = Options(data=SHARED / "data/coco", work_dir=tmp_path)
    metrics = run_test(read_config("detr_r50"), "hf://facebook/detr-resnet-50", options)
    assert metrics["coco/bbox_mAP"] == pytest.approx(0.451, abs=0.003)


@pytest.mark.parametrize("keep", [("model", "args"), ("model",)])
def test_transcenter_checkpoint_gives_the_authors_outputs(keep, tmp_path):
    model = dab_mm.load_model(saved("transcenter_r50", tmp_path, keep), device="cpu")
    pairs = cases.frame_pairs()
    frames = torch.stack([pairs.pop("current"), pairs.pop("previous")], 1)
    with torch.no_grad():
        outputs = model(frames, mode="tensor", **pairs)
    expected = cases.outputs("transcenter_r50")
    assert outputs.keys() == expected.keys()
    for name, (plain, letterboxed) in outputs.items():
        np.testing.assert_allclose(plain, expected[name][0], atol=1e-3, rtol=0)
        np.testing.assert_allclose(letterboxed, expected[name][1], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("name", "keep", "scale"),
    [
        ("transcenter_v2", ("model", "args"), (192, 128)),
        ("transcenter_v2_lite", ("model",), (1088, 608)),
        pytest.param("transcenter_v2", ("model",), (1088, 640), marks=pytest.mark.slow),
    ],
)
def test_transcenter_v2_checkpoint_gives_the_authors_outputs(name, keep, scale, tmp_path):
    model = dab_mm.load_model(saved(name, tmp_path, keep), device="cpu")
    assert inference_size(model.cfg) == scale
    pairs = cases.frame_pairs()
    frames = torch.stack([pairs["current"], pairs["previous"]], 1)
    given = dict(padding=pairs["padding"], previous_centres=cases.previous_centres())
    with torch.no_grad():
        outputs = model(frames, mode="tensor", **given)
    outputs["features"] = outputs["features"][:, :, ::4, ::4]
    torch.testing.assert_close(
        {key: output.numpy() for key, output in outputs.items()},
        cases.outputs(name),
        atol=1e-3,
        rtol=0,
    )
