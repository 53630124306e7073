"""The authors' own outputs, and DETR's trained weights on real images."""

import json
import runpy

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, padded_batch

import dab_mm
from dab_mm.commands.running import test as run_test
from dab_mm.config_files import read_config
from dab_mm.training.config import Options

pytestmark = needs_shared
CASES = SHARED / "reference"


@pytest.fixture(scope="module")
def cases():
    return runpy.run_path(str(CASES / "cases.py"))


def saved(cases, name, folder, keep=("model", "args", "epoch")):
    checkpoint = cases["checkpoint"](CASES / f"{name}.json")
    torch.save({key: checkpoint[key] for key in keep}, folder / "authors.pth")
    return folder / "authors.pth"


def assert_reference_outputs(model, cases, name):
    samples = padded_batch(cases["IMAGE_SIZES"])["data_samples"]
    with torch.no_grad():
        logits, boxes = model(cases["batch"](), samples, mode="tensor")
    coco = json.loads((SHARED / "data/coco/annotations/instances_val2017.json").read_text())
    ids = sorted(category["id"] for category in coco["categories"])
    expected = np.load(CASES / f"{name}.npz")
    np.testing.assert_allclose(logits[-1], expected["logits"][..., ids], atol=1e-3, rtol=0)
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
def test_authors_checkpoint_gives_their_outputs(cases, name, tmp_path):
    model = dab_mm.load_model(saved(cases, name, tmp_path), device="cpu")
    assert_reference_outputs(model, cases, name)


def test_file_without_options_needs_a_config(cases, tmp_path):
    name = "dab_detr_r50_dc5_3patterns"
    path = saved(cases, name, tmp_path, keep=["model"])
    with pytest.raises(dab_mm.InputError, match=r"DC5.*Give a config"):
        dab_mm.load_model(path)
    assert_reference_outputs(dab_mm.load_model(path, name, device="cpu"), cases, name)


def test_dc5_weights_are_refused_by_a_stride_32_config(cases, tmp_path):
    path = saved(cases, "dab_detr_r50_dc5_3patterns", tmp_path)
    with pytest.raises(dab_mm.InputError, match="dc5 is True in the file and False in the config"):
        dab_mm.load_model(path, "dab_detr_r50_3patterns")


@pytest.mark.slow
def test_trained_detr_has_its_known_ap(tmp_path):
    options = Options(data=SHARED / "data/coco", work_dir=tmp_path)
    metrics = run_test(read_config("detr_r50"), "hf://facebook/detr-resnet-50", options)
    assert metrics["coco/bbox_mAP"] == pytest.approx(0.451, abs=0.003)


@pytest.mark.parametrize("keep", [("model", "args"), ("model",)])
def test_transcenter_checkpoint_gives_the_authors_outputs(cases, keep, tmp_path):
    model = dab_mm.load_model(saved(cases, "transcenter_r50", tmp_path, keep), device="cpu")
    pairs = cases["frame_pairs"]()
    frames = torch.stack([pairs.pop("current"), pairs.pop("previous")], 1)
    with torch.no_grad():
        outputs = model(frames, mode="tensor", **pairs)
    expected = np.load(CASES / "transcenter_r50.npz")
    assert outputs.keys() == expected.keys()
    for name, (plain, letterboxed) in outputs.items():
        np.testing.assert_allclose(plain, expected[name][0], atol=1e-3, rtol=0)
        np.testing.assert_allclose(letterboxed, expected[name][1], atol=0.05, rtol=0)
