"""MMDetection's checkpoints of DINO and Deformable DETR, in each command."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from helpers import build, padded_batch, saved, set_short_side
from stock_deformable import DINO, PLAIN, REFINE, SWIN, TWO_STAGE, pair, small
from torch.testing import assert_close

from dab_mm import Detector, InputError, load_model
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.training.class_rows import with_classes

CLASSES = ("circle", "square", "triangle")
slow = pytest.mark.slow


def each_model(*quick):
    names = PLAIN, REFINE, TWO_STAGE, DINO, SWIN
    cases = [name if name in quick else pytest.param(name, marks=slow) for name in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """From a config's name to MMDetection's model, and its checkpoint as that runner saves it."""

    @cache
    def save(name, classes=CLASSES):
        cfg, path = small(name), tmp_path_factory.mktemp("stock") / "model.pth"
        set_short_side(cfg, 64)
        model = pair(cfg)[0].eval()
        meta = dict(cfg=cfg.pretty_text, dataset_meta=dict(classes=classes))
        torch.save(dict(meta=meta, state_dict=model.state_dict()), path)
        return model, path

    return save


@each_model(DINO, PLAIN)
@torch.no_grad()
def test_the_stored_config_builds_our_model_also_after_converting(name, stock, tmp_path):
    expected, path = stock(name)
    main(["convert", str(path), str(tmp_path / "ours.pth")])
    model, batch = load_model(tmp_path / "ours.pth", device="cpu"), padded_batch()
    assert type(model).__module__.startswith("dab_mm")
    assert_close(model(**batch), expected(**batch), rtol=0, atol=1e-4)
    expected.load_state_dict(saved(tmp_path / "ours.pth")["state_dict"])


def test_refining_weights_do_not_fit_a_config_with_shared_branches(stock):
    cfg = small(PLAIN)
    cfg.model.type = "dab_mm.DeformableDETR"
    with pytest.raises(InputError, match="with_box_refine is True in the file"):
        load_model(stock(REFINE)[1], cfg)


@each_model(REFINE)
def test_detect_explain_and_track(name, stock, shapes, moving_shapes, tmp_path):
    path, image = str(stock(name)[1]), str(shapes / "images/val_0.png")
    main(["detect", path, image, "--out", str(tmp_path / "a"), "--explain", "--score-thr=0"])
    assert json.loads((tmp_path / "a/detections.json").read_text())
    assert len(list((tmp_path / "a").rglob("*.[pj][np]g"))) == 2
    main(
        ["track", path, str(moving_shapes / "val/c"), "--out", str(tmp_path / "b"), "--score-thr=0"]
    )
    assert next((tmp_path / "b").rglob("*.txt")).read_text()


@pytest.mark.parametrize(("name", "size"), [(REFINE, 2), (DINO, 4)])
def test_an_explanation_starts_from_a_point_or_a_box(name, size, stock, shapes, monkeypatch):
    drawn = []
    record = lambda panel, anchors: drawn.extend(anchors) or panel  # noqa: E731
    monkeypatch.setattr("dab_mm.visualization.explanations._draw_anchors", record)
    detector = Detector(stock(name)[1], device="cpu")
    detector.explain(detector(shapes / "images/val_0.png"))
    assert [len(anchor) for anchor in drawn] == [size, 4, 4, 4]


@each_model(DINO)
def test_fine_tuning_and_testing(name, stock, shapes, tmp_path):
    _, path = stock(name, ("triangle", "cat", "circle"))
    options = ["train_cfg.max_iters=2", "optim_wrapper.optimizer.lr=1e-7", "log_level=WARNING"]
    where = ["--data", str(shapes), "--work-dir", str(tmp_path)]
    main(["train", str(path), *where, "--cfg-options", *options])
    before, after = saved(path)["state_dict"], saved(tmp_path / "best.pth")["state_dict"]
    for key in before:
        if "cls_branches.0" in key or "label_embedding" in key:
            assert_close(after[key][[0, 2]], before[key][[2, 0]], rtol=0, atol=1e-4)
    assert load_model(tmp_path / "best.pth").dataset_meta["classes"] == CLASSES

    config = small(name)
    config.model.type = f"dab_mm.{config.model.type}"
    config.dump(tmp_path / "stock_config.py")
    where = ["--data", str(shapes), "--work-dir", str(tmp_path / "test"), "--short-side=64"]
    workers = ["test_dataloader.num_workers=0", "test_dataloader.persistent_workers=False"]
    files = str(tmp_path / "stock_config.py"), str(stock(name)[1])
    main(["test", *files, *where, "--out", str(tmp_path / "out.pkl"), "--cfg-options", *workers])
    assert (tmp_path / "out.pkl").exists()


def test_the_row_that_ranks_proposals_outlives_its_class(stock):
    old, path = stock(TWO_STAGE)
    model = build(small(TWO_STAGE, **{"bbox_head.num_classes": 2}), type="dab_mm.DeformableDETR")
    carried, _ = with_classes(read_checkpoint(path), model, ("triangle", "cat"), {})
    assert carried.load_into(model, None) == []
    batch = padded_batch()
    with torch.no_grad():
        (logits, boxes), (old_logits, old_boxes) = model.eval()(**batch), old(**batch)
    assert_close((logits[..., 0], boxes), (old_logits[..., 2], old_boxes), rtol=0, atol=1e-4)


@slow
def test_export_with_so_many_proposals_that_rounding_swaps_some(tmp_path):
    pytest.importorskip("onnxruntime")
    cfg = small(DINO, **{"num_queries": 900, "decoder.num_layers": 1})
    weights = pair(cfg)[0].state_dict()
    weights["bbox_head.cls_branches.1.weight"] *= 0.2  # low, close scores, as on a background
    weights["bbox_head.cls_branches.1.bias"] -= 4.6
    torch.save(dict(meta=dict(cfg=cfg.pretty_text), state_dict=weights), tmp_path / "model.pth")
    main(["export", str(tmp_path / "model.pth"), str(tmp_path / "model.onnx")])


@slow
@each_model()
@torch.no_grad()
def test_export(name, stock, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from test_export import BATCHES, inputs_of

    expected, path = stock(name)
    main(["export", str(path), str(tmp_path / "model.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for images, samples, padding in map(inputs_of, BATCHES):
        found = session.run(None, dict(images=images.numpy(), padding=padding.numpy()))
        for output, layers in zip(found, expected(images, samples), strict=True):
            np.testing.assert_allclose(output, layers[-1], atol=2e-4)
