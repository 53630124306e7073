"""Tracking with exported models, against their checkpoints."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import build, grow_boxes, randomised, small_config
from numpy.testing import assert_allclose, assert_array_equal

from dab_mm import InputError, Tracker
from dab_mm.apis.export import WithInnerTensors, graph_of
from dab_mm.checkpoints import native
from dab_mm.cli import main
from dab_mm.commands.describing import describe
from dab_mm.data.images import read_image
from dab_mm.exported.description import Description
from dab_mm.exported.reading import Export
from dab_mm.inference.centres import TEST_CFG

RUNTIMES = ["openvino", "onnxruntime"]
DETECTOR = "dab_detr_finetune"


@pytest.fixture
def clip(moving_shapes):
    """Wider than high, so that the letterbox pads it."""
    return [read_image(path)[:70] for path in sorted((moving_shapes / "val/c/img1").iterdir())]


def assert_same_tracks(tracker, expected_tracker, clip):
    """Also after a gap in the clip, and after a new start."""
    for image, skipped in zip([*clip, *clip[:2]], [0, 0, 2, 0, None, 0], strict=True):
        for each in (tracker, expected_tracker):
            each.reset() if skipped is None else each.skip(skipped)
        found, expected = tracker.update(image), expected_tracker.update(image)
        assert len(expected)
        assert_array_equal([found.ids, found.labels], [expected.ids, expected.labels])
        assert_allclose(found.boxes, expected.boxes, atol=0.01)
        assert_allclose(found.scores, expected.scores, atol=1e-4)
        for cue, expected_cue in zip(cues_of(found.frame), cues_of(expected.frame), strict=True):
            assert_allclose(cue, expected_cue, atol=2e-3, rtol=1e-3)
        if expected_tracker.can_explain:
            assert abs(found.explain().astype(int) - expected.explain()).mean() < 0.5


def cues_of(frame):
    forwards = [[id, *shift] for id, shift in (frame.track_displacements or {}).items()]
    cues = frame.embeddings, frame.displacements, frame.heatmap, forwards
    return [cue for cue in cues if cue is not None]


def as_first_exported(path, folder):
    """With only the metadata that the first exports had."""
    import onnx

    model = onnx.load(path)
    kept = ("classes", "preprocessing", "activation")
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key in kept}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, folder / "old.onnx")
    return folder / "old.onnx"


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        (DETECTOR, "onnxruntime"),
        pytest.param(DETECTOR, "openvino", marks=pytest.mark.slow),
        *(
            pytest.param(name, runtime, marks=pytest.mark.slow)
            for name in (
                *("detr_r50", "dab_dinov2_finetune", "transcenter_demo"),
                *("transcenter_finetune", "transcenter_v2_mot17", "transcenter_lite_mot20"),
            )
            for runtime in RUNTIMES
        ),
    ],
)
def test_an_export_tracks_as_its_checkpoint(name, runtime, checkpoints, exports, clip):
    pytest.importorskip(runtime)
    settings = dict(score_thr=0, confirm_frames=1, short_side=75)
    exported = Tracker(exports(name), runtime=runtime, **settings)
    assert_same_tracks(exported, Tracker(checkpoints(name), **settings), clip)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("transcenter_demo", {}),
        ("transcenter_lite_mot17", {"test_cfg.clip_boxes": True}),
        ("transcenter_lite_mot17", {"test_cfg.embeddings_from_backbone": True}),
    ],
)
def test_dense_maps_give_the_checkpoints_tracks(name, changes, clip, tmp_path, monkeypatch):
    """An export takes long, so here PyTorch runs the graph that would have been exported."""
    cfg = small_config(name)
    cfg.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    weights = randomised(build(cfg)).state_dict()
    grow_boxes(weights)
    native.write(tmp_path / "model.pth", weights, cfg.to_dict(), ("a", "b", "c"))
    expected = Tracker(tmp_path / "model.pth")
    graph = graph_of(expected.model)
    names = list(graph.example(2, 32, 32))

    @torch.no_grad()
    def network(inputs):
        outputs = WithInnerTensors(graph)(*(torch.from_numpy(inputs[name]) for name in names))
        for given in inputs.keys() & outputs.keys():
            if inputs[given].any():  # or there are no tracks yet
                assert_allclose(inputs[given], outputs[given], atol=1e-4)
        return {name: output.numpy() for name, output in outputs.items()}

    description = Description.from_metadata(describe(expected.model).to_metadata())
    export = Export(Path("model.onnx"), description, set(names))
    monkeypatch.setattr("dab_mm.apis.predictor.read_export", lambda _: export)
    monkeypatch.setattr("dab_mm.apis.predictor.load_network", lambda *_, **__: network)
    assert_same_tracks(Tracker("model.onnx"), expected, clip)


def test_an_older_detector_tracks_without_appearance(
    checkpoints, exports, clip, tmp_path, monkeypatch
):
    logged = []
    monkeypatch.setattr("dab_mm.apis.predictor.log", lambda message, _: logged.append(message))
    old = Tracker(
        as_first_exported(exports(DETECTOR), tmp_path), score_thr=0, runtime="onnxruntime"
    )
    assert all(len(tracks) and tracks.frame.embeddings is None for tracks in map(old.update, clip))
    assert len(logged) == 1 and "old.onnx: is an older export" in logged[0]
    with pytest.raises(InputError, match="only TransCenter"):
        old.update(clip[0]).explain()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transcenter_demo", "transcenter_finetune"])
def test_an_older_transcenter_finds_the_same_objects(
    name, checkpoints, exports, clip, tmp_path, monkeypatch
):
    monkeypatch.setitem(TEST_CFG, "score_thr", 0.0)  # an untrained heatmap is low everywhere
    old = Tracker(as_first_exported(exports(name), tmp_path), score_thr=0)
    checkpoint = Tracker(checkpoints(name))
    for image in clip:
        found, expected = old.update(image), checkpoint.update(image).frame
        assert_allclose(found.frame.corners[: len(expected.scores)], expected.corners, atol=0.01)
        assert len(found) and found.frame.embeddings is None


@pytest.mark.slow
@pytest.mark.parametrize("name", [DETECTOR, "transcenter_finetune", "ready detections"])
def test_the_command_imports_no_pytorch(name, checkpoints, exports, moving_shapes, tmp_path):
    footage = str(moving_shapes / "val/c")
    if name == "ready detections":
        main(["detect", str(checkpoints(DETECTOR)), footage + "/img1", "--out", str(tmp_path)])
    source = tmp_path / "detections.json" if name == "ready detections" else exports(name)
    command = ["track", str(source), footage, "--out", str(tmp_path / "out"), "--score-thr=0"]
    command += ["--explain"] * name.startswith("transcenter")
    code = "import sys, dab_mm.cli; dab_mm.cli.main(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, *command], text=True).split()
    assert "scipy" in modules and not {"torch", "mmcv", "mmdet", "mmengine"} & set(modules)
    assert (tmp_path / "out/c.txt").read_text() and (tmp_path / "out/c.mp4").exists()
