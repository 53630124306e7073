"""ONNX files, at other sizes than the one that they were exported at."""

import json

import numpy as np
import pytest
import torch
from helpers import padded_batch

from dab_mm import load_model
from dab_mm.cli import main
from dab_mm.layers.tokens import padding_mask

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
BATCHES = [[(96, 160), (136, 72)], [(200, 120)], [(40, 56)] * 4]


def session_of(path):
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    softmaxes = {node.output[0] for node in model.graph.node if node.op_type == "Softmax"}
    guarded = {node.input[0] for node in model.graph.node if node.op_type == "IsNaN"}
    assert not softmaxes & guarded  # or OpenVINO would not fuse attention
    assert b"dab_mm/" not in model.SerializeToString()
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["classes"] == ["circle", "square", "triangle"]
    assert metadata["preprocessing"]["mean"] == [123.675, 116.28, 103.53]
    return onnxruntime.InferenceSession(path)


def inputs_of(sizes):
    images, samples = padded_batch(sizes, [0] * len(sizes)).values()
    padding = padding_mask(images, samples)
    return images, samples, torch.zeros_like(images[:, 0]).bool() if padding is None else padding


OTHERS = [
    "detr_r50",
    "conditional_detr_r50",
    "dab_detr_r50_dc5_3patterns",
    "dab_deformable_detr_r50",
    "dab_dinov2_finetune",
]


@pytest.mark.parametrize(
    "name", ["dab_detr_finetune", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
@torch.no_grad()
def test_detectors(checkpoints, exports, name):
    session, model = session_of(exports(name)), load_model(checkpoints(name))
    for images, samples, padding in map(inputs_of, BATCHES):
        found = session.run(
            ["logits", "boxes"], dict(images=images.numpy(), padding=padding.numpy())
        )
        for output, expected in zip(found, model(images, samples, mode="tensor"), strict=True):
            np.testing.assert_allclose(output, expected[-1], atol=2e-4)


@pytest.mark.slow
@torch.no_grad()
def test_transcenter(checkpoints, exports):
    name = "transcenter_demo"
    session, model = session_of(exports(name)), load_model(checkpoints(name))
    for images, _, padding in map(inputs_of, BATCHES):
        others = dict(previous_heatmap=torch.rand_like(images[:, :1, ::4, ::4]), padding=padding)
        expected = model(torch.stack([images, images.flip(2)], 1), mode="tensor", **others)
        inputs = dict(images=images, previous_images=images.flip(2), **others)
        found = session.run(list(expected), {name: x.numpy() for name, x in inputs.items()})
        for output, wanted in zip(found, expected.values(), strict=True):
            np.testing.assert_allclose(output, wanted, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transcenter_v2_mot17", "transcenter_lite_mot17"])
@torch.no_grad()
def test_transcenter_v2(checkpoints, exports, name):
    session, model = session_of(exports(name)), load_model(checkpoints(name))
    for (images, _, padding), num_tracks in zip(map(inputs_of, BATCHES), (4, 1, 30), strict=True):
        centres = 12 * torch.rand(len(images), num_tracks, 2)
        others = dict(previous_centres=centres, padding=padding)
        expected = model(torch.stack([images, images.flip(2)], 1), mode="tensor", **others)
        inputs = dict(images=images, previous_images=images.flip(2), **others)
        found = session.run(list(expected), {name: x.numpy() for name, x in inputs.items()})
        for output, wanted in zip(found, expected.values(), strict=True):
            np.testing.assert_allclose(output, wanted, atol=1e-3)


@pytest.mark.slow
def test_a_file_that_disagrees_is_not_kept(checkpoints, tmp_path, monkeypatch):
    run = onnxruntime.InferenceSession.run
    spoiled = lambda *arguments: [output * 1.01 for output in run(*arguments)]  # noqa: E731
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", spoiled)
    with pytest.raises(SystemExit, match="differs from PyTorch"):
        main(["export", str(checkpoints("detr_r50")), str(tmp_path / "model.onnx")])
    assert not list(tmp_path.iterdir())
