"""Trackers through the tools, the Python API and MMDetection's own models and functions."""

import shutil

import mmcv
import numpy as np
import pytest
import torch
from helpers import build, set_short_side, shrunk, write_sequence
from mmdet.apis import inference_detector, inference_mot
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, TrackDataSample
from mmengine.hub import get_config
from PIL import Image

import dab_mm
from dab_mm.checkpoints import native
from dab_mm.cli import main
from dab_mm.config_files import CONFIG_DIR, read_config
from dab_mm.data.images import images_in
from dab_mm.data.mot_file import corners, in_frame, read_rows
from dab_mm.tracking import BaseTransCenter, TransCenterTracker
from dab_mm.training.data_folder import use_data_folder

EAGER = [f"model.tracker.{name}_thr=0" for name in ("score", "birth")]
EAGER += ["model.tracker.confirm_frames=1", "model.tracker.duplicate_iou=1"]
EAGER += ["model.test_cfg.score_thr=0", "model.test_cfg.max_per_img=5"]


def run(command, *arguments, data, work_dir, options=EAGER):
    options = [*options, "train_cfg.max_iters=3"] if command == "train" else options
    flags = ["--data", data, "--work-dir", work_dir, "--cfg-options", *options]
    main([command, *map(str, (*arguments, *flags))])
    return "".join(log.read_text() for log in work_dir.glob("*/*.log"))


@pytest.fixture(scope="module")
def trained(moving_shapes, tmp_path_factory):
    work_dir = tmp_path_factory.mktemp("tracker")
    log = run("train", "transcenter_demo", data=moving_shapes, work_dir=work_dir)
    assert "motchallenge-metric/HOTA" in log
    return work_dir / "model.pth"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if "_v2_" in name or "_lite_" in name else ())
        for name in (path.stem for path in CONFIG_DIR.glob("transcenter_*.py"))
    ],
)
def test_each_config_builds_our_model(name):
    assert isinstance(build(read_config(name)), BaseTransCenter)


@pytest.mark.parametrize("name", ["transcenter_r50_mot20", "examples/video_with_stills"])
def test_data_folder_replaces_the_first_data_set(name, moving_shapes):
    use_data_folder(cfg := read_config(name), moving_shapes)
    first = cfg.train_dataloader.dataset.get("datasets", [cfg.train_dataloader.dataset])[0]
    assert first.data_prefix.img_path == str(moving_shapes / "train") and "half" not in first


def test_tool_api_and_mmdetection_agree_and_every_frame_is_drawn(trained, moving_shapes, tmp_path):
    run(
        "test",
        "transcenter_demo",
        trained,
        "--show-dir=drawn",
        data=moving_shapes,
        work_dir=tmp_path,
    )
    assert len(list(tmp_path.glob("*/drawn/[cd]/*.png"))) == 8

    tracker, model = dab_mm.Tracker(trained), dab_mm.load_model(trained)
    assert tracker.classes == ("circle", "square", "triangle")
    for clip, load in zip("cdc", (str, mmcv.imread, Image.open), strict=True):
        results = read_rows(tmp_path / f"results/{clip}.txt")
        tracker.reset()
        tracker.skip(10)  # more than the last clip had, which must still be forgotten
        for index, path in enumerate(images_in(moving_shapes / f"val/{clip}/img1")):
            tracks, rows = tracker.update(load(path)), in_frame(results, index + 1)
            assert len(tracks) and tracks.ids.tolist() == rows["id"].tolist()
            assert (tracks.labels + 1).tolist() == rows["category"].tolist()
            np.testing.assert_allclose(tracks.boxes, corners(rows), atol=2e-3)
            stock = inference_mot(model, mmcv.imread(path), index, 4)[0].pred_track_instances
            np.testing.assert_allclose(stock.bboxes, tracks.boxes, atol=2e-3)


def test_frames_that_are_grey_or_unusable(trained, tmp_path):
    tracker, grey = dab_mm.Tracker(trained), np.arange(2400, dtype=np.uint8).reshape(40, 60)
    boxes = tracker.update(grey).boxes
    tracker.reset()
    np.testing.assert_array_equal(tracker.update(np.dstack([grey] * 3)).boxes, boxes)
    (tmp_path / "text.jpg").write_text("no picture")
    for frame, cause in (
        (grey / 255, "uint8"),
        (tmp_path / "text.jpg", "text.jpg: not a readable"),
    ):
        with pytest.raises(dab_mm.InputError, match=cause):
            tracker.update(frame)


def test_without_val_training_splits_each_clip_and_says_so(moving_shapes, tmp_path):
    shutil.copytree(moving_shapes / "train", tmp_path / "data/train")
    log = run("train", "transcenter_demo", data=tmp_path / "data", work_dir=tmp_path)
    assert "first half of each clip" in log and "second half of each clip" in log


def test_a_test_split_gets_result_files_only(trained, tmp_path):
    write_sequence(tmp_path / "data/test/new", None)
    log = run("test", "transcenter_demo", trained, data=tmp_path / "data", work_dir=tmp_path)
    assert "HOTA" not in log.split("Loaded")[1]
    assert set(read_rows(tmp_path / "results/new.txt")["frame"]) == {1, 2, 3}


def test_training_on_stills(shapes, tmp_path):
    run("train", "transcenter_demo", data=shapes, work_dir=tmp_path)
    assert dab_mm.Tracker(tmp_path / "model.pth").classes == ("circle", "square", "triangle")


def test_dab_detr_in_bytetrack_sees_what_it_sees_alone(moving_shapes, tmp_path):
    alone, cfg = shrunk(read_config("dab_detr_r50")), read_config("examples/bytetrack_dab_detr")
    set_short_side(alone, 64)
    classes = ("circle", "square", "triangle")
    native.write(tmp_path / "detector.pth", build(alone).state_dict(), alone.to_dict(), classes)
    cfg.model.detector = alone.model
    cfg.dump(tmp_path / "bytetrack.py")
    arguments = tmp_path / "bytetrack.py", tmp_path / "detector.pth", "--short-side=64"
    run("test", *arguments, data=moving_shapes, work_dir=tmp_path / "work", options=EAGER[:4])

    detector = dab_mm.load_model(tmp_path / "detector.pth")
    expected = inference_detector(detector, str(moving_shapes / "val/c/img1/000001.png"))
    first_frame = in_frame(read_rows(tmp_path / "work/results/c.txt"), 1)
    np.testing.assert_allclose(corners(first_frame), expected.pred_instances.bboxes, atol=2e-3)
    np.testing.assert_allclose(first_frame["score"], expected.pred_instances.scores, atol=1e-3)


def test_our_tracker_replaces_bytetracker_in_the_stock_config():
    name = "bytetrack_yolox_x_8xb4-80e_crowdhuman-mot17halftrain_test-mot17halfval"
    config = get_config(f"mmdet::bytetrack/{name}.py").model
    config.detector.backbone.update(deepen_factor=0.1, widen_factor=0.125)
    config.detector.neck.update(in_channels=[32, 64, 128], out_channels=32)
    config.detector.bbox_head.update(in_channels=32, feat_channels=32)
    config.tracker = dict(type="dab_mm.TransCenterTracker", score_thr=0, birth_thr=0)
    model = MODELS.build(config).eval()
    meta = dict(img_shape=(64, 64), scale_factor=(1.0, 1.0))
    frames = [DetDataSample(metainfo=dict(meta, frame_id=index)) for index in range(2)]
    with torch.no_grad():
        model(torch.ones(1, 2, 3, 64, 64), [TrackDataSample(video_data_samples=frames)])
    first, second = (frame.pred_track_instances.instances_id.tolist() for frame in frames)
    assert isinstance(model.tracker, TransCenterTracker) and first == second != []
