"""An exported detector in the place of its checkpoint."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from helpers import ROOT, small_config
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from dab_mm import Detector, InputError, load_model
from dab_mm.apis.predictor import open_predictor
from dab_mm.checkpoints import native
from dab_mm.checkpoints.reading import read_checkpoint
from dab_mm.cli import main
from dab_mm.commands.describing import describe
from dab_mm.exported import runtimes
from dab_mm.exported.runtimes import SteadyShapes, load_network

onnx = pytest.importorskip("onnx")
NAME = "dab_detr_finetune"
IMAGES = [
    np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for shape in [(120, 200), (150, 91), (64, 64)]
]


@pytest.fixture(params=runtimes.RUNTIMES)
def runtime(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def edited(exports, tmp_path):
    """Gives a copy of the shared export, with these values in its metadata. None removes one."""

    def copy(**changes):
        model = onnx.load(exports(NAME))
        metadata = {entry.key: entry.value for entry in model.metadata_props} | changes
        onnx.helper.set_model_props(model, {key: x for key, x in metadata.items() if x is not None})
        onnx.save(model, tmp_path / "edited.onnx")
        return tmp_path / "edited.onnx"

    return copy


def assert_same_detections(all_found, all_expected):
    """In any order, because rounding swaps nearly equal scores."""
    for found, expected in zip(all_found, all_expected, strict=True):
        assert len(found) == len(expected) > 0
        rows = [np.c_[x.boxes, 1000 * x.scores, x.labels] for x in (found, expected)]
        distances = abs(rows[0][:, None] - rows[1]).max(-1)
        assert distances[linear_sum_assignment(distances)].max() < 0.05


def config_with(resize=None, **model_settings):
    cfg = small_config(NAME)
    cfg.merge_from_dict({"model": model_settings})
    if resize is not None:
        cfg.test_dataloader.dataset.pipeline[1:2] = resize
    return cfg


def test_it_finds_the_checkpoints_boxes(checkpoints, exports, runtime):
    detector = Detector(exports(NAME), runtime=runtime)
    assert_same_detections(detector(IMAGES), Detector(checkpoints(NAME))(IMAGES))
    assert detector.classes == ("circle", "square", "triangle") and detector.model is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr_r50", "dab_detr_r50", "dab_dinov2_finetune", "dino_r50"])
@pytest.mark.parametrize("settings", [{}, dict(batch_size=3, short_side=160)])
def test_so_do_the_other_models(checkpoints, exports, name, runtime, settings):
    found = Detector(exports(name), runtime=runtime, **settings)(IMAGES)
    assert_same_detections(found, Detector(checkpoints(name), **settings)(IMAGES))


CANVAS = dict(type="dab_mm.CanvasPreprocessor", size=(100, 80), pad_size_divisor=8, pad_value=1)
CASES = {
    "limits": config_with(test_cfg=dict(max_per_img=30, nms_iou=0.2)),
    "padding": config_with(
        [dict(type="Resize", scale=(70, 50), keep_ratio=False)],
        data_preprocessor=dict(pad_size_divisor=32, pad_value=-2, bgr_to_rgb=False),
    ),
    "canvas": config_with(
        [dict(type="dab_mm.ResizeWithin", scale=(90, 70), backend="pillow")],
        data_preprocessor=dict(CANVAS, boxes_on_canvas=True),
    ),
    "boxes off the canvas": config_with(data_preprocessor=dict(CANVAS, boxes_on_canvas=False)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_file_carries_the_configs_settings(checkpoints, edited, case, tmp_path):
    checkpoint = native_copy(checkpoints(NAME), CASES[case], tmp_path)
    path = edited(**describe(load_model(checkpoint)).to_metadata())
    settings = dict(batch_size=2, short_side=96 if "canvas" in case else None)
    detector = Detector(path, runtime="onnxruntime", **settings)
    assert_same_detections(detector(IMAGES), Detector(checkpoint, **settings)(IMAGES))
    assert detector.best_score_thr == detector(IMAGES[0]).picture_thr == 0.25


def native_copy(checkpoint, cfg, folder):
    stored = read_checkpoint(checkpoint)
    native.write(folder / "copy.pth", stored.weights, cfg.to_dict(), stored.classes, score_thr=0.25)
    return folder / "copy.pth"


def test_it_keeps_the_size_of_the_training_images(checkpoints, edited):
    model = load_model(checkpoints(NAME))
    model.training_image_size = (4000, 3000)
    detector = Detector(edited(**describe(model).to_metadata()), tile=True)
    assert detector.tiling.tile_size == (4000, 3000)


def test_a_short_side_scales_the_long_side_too(checkpoints, exports):
    for source, runtime in ((checkpoints(NAME), None), (exports(NAME), "onnxruntime")):
        predictor = open_predictor(source, short_side=128, runtime=runtime)
        assert predictor.trained_size == (85, 64)
        for shape, resized in [((1000, 1000), (128, 128)), ((1000, 100), (170, 17))]:
            prepared = predictor.prepare(np.zeros((*shape, 3), np.uint8))
            assert (prepared.values if runtime else prepared["inputs"]).shape[1:] == resized


def test_a_short_side_scales_a_trackers_letterbox(checkpoints):
    usual, larger = (
        open_predictor(checkpoints("transcenter_demo"), short_side=side).prepare(IMAGES[0])
        for side in (None, 128)
    )
    sides = np.array(usual["inputs"].shape[-2:])
    assert larger["inputs"].shape[-2:] == tuple(2 * sides)


def test_the_command_takes_it(checkpoints, exports, shapes, tmp_path):
    def detect(source, *flags):
        flags = "--short-side=96", f"--out={tmp_path}", *flags
        main(["detect", str(source), str(shapes / "images/val_0.png"), *flags])
        written = json.loads((tmp_path / "detections.json").read_text())
        return [[*box["bbox"], box["score"], box["category_id"]] for box in written["annotations"]]

    found = detect(exports(NAME), "--runtime=onnxruntime")
    assert found
    np.testing.assert_allclose(found, detect(checkpoints(NAME)), atol=0.05)
    with pytest.raises(SystemExit, match="no anchors or attention to explain"):
        detect(exports(NAME), "--explain")


def test_the_first_exports_run_with_the_heads_defaults(checkpoints, edited, exports, monkeypatch):
    """Their metadata had three keys, and these values."""
    warnings = []
    monkeypatch.setattr("dab_mm.apis.predictor.log", lambda text, _: warnings.append(text))
    Detector(exports(NAME), runtime="onnxruntime")
    resize = dict(type="Resize", scale=[85, 64], keep_ratio=True, interpolation="area")
    preprocessing = dict(
        channel_order="RGB", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]
    )
    later = {entry.key: None for entry in onnx.load(exports(NAME)).metadata_props}
    first = dict(classes='["circle", "square", "triangle"]', activation='"sigmoid"')
    for step, steps in ((resize, None), (None, [dict(type="Resize", scale_factor=1.0)])):
        first["preprocessing"] = json.dumps(dict(preprocessing, resize=step))
        path = edited(**later | first)
        cfg = config_with(steps)
        cfg.model.test_cfg = {}
        found = Detector(path, runtime="onnxruntime")(IMAGES)
        assert_same_detections(found, Detector(checkpoints(NAME), cfg)(IMAGES))
    assert len(warnings) == 2 and "edited.onnx: is an older export" in warnings[0]
    with pytest.raises(InputError, match="a short side can't be set"):
        Detector(path, short_side=64, runtime="onnxruntime")


def test_an_inner_tensor_can_be_an_output(exports, runtime):
    graph = onnx.load(exports(NAME)).graph
    name = next(node.output[0] for node in graph.node if node.op_type == "MaxPool")
    network = load_network(exports(NAME), runtime, extra_outputs=[name])
    images, padding = np.ones((1, 3, 64, 96), np.float32), np.zeros((1, 64, 96), bool)
    outputs = network(dict(images=images, padding=padding))
    assert list(outputs) == ["logits", "boxes", name] and outputs[name].shape == (1, 8, 16, 24)


# What is refused


def test_a_step_that_needs_pytorch_is_named(checkpoints, edited):
    resize = dict(type="Resize", scale=(85, 64), keep_ratio=True)
    cfg = config_with([resize, dict(type="Pad", size_divisor=32), dict(resize)])
    cfg.test_dataloader.dataset.pipeline[0].update(color_type="grayscale")
    model = load_model(checkpoints(NAME), cfg)

    class OwnHead(type(model.bbox_head)):
        def predict_by_feat(self, *arguments):
            return []

    model.bbox_head.__class__ = OwnHead
    with pytest.raises(InputError, match=r"LoadImageFromFile, Pad, Resize, .*OwnHead"):
        Detector(edited(**describe(model).to_metadata()))


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(preprocessing=None), "not written by dab-mm export"),
        (dict(classes=None), "metadata can't be used"),
        (dict(preprocessing="{"), "metadata can't be used"),
        (dict(preprocessing="[]"), "metadata can't be used"),
        (dict(max_per_img='"all"'), "max_per_img is not valid"),
        (dict(activation='"tanh"'), "activation is not valid"),
        (dict(classes='["circle"]'), "number of classes"),
    ],
)
def test_bad_metadata_is_refused(edited, changes, message):
    with pytest.raises(InputError, match=f"edited.onnx: .*{message}"):
        Detector(edited(**changes))


def test_a_damaged_file_is_refused(exports, tmp_path):
    whole, path = exports(NAME).read_bytes(), tmp_path / "bad.onnx"
    with pytest.raises(InputError, match="no such file"):
        Detector(path)
    for contents in (b"", b"Not a model.", whole[: len(whole) // 2], whole[:-1]):
        path.write_bytes(contents)
        with pytest.raises(InputError, match=r"bad.onnx: (is damaged|was not written)"):
            Detector(path)


def test_a_graph_that_cannot_be_loaded_gets_one_message(exports, runtime, tmp_path, capfd):
    model = onnx.load(exports(NAME))
    next(node for node in model.graph.node if node.op_type == "MaxPool").op_type = "MaxPoll"
    onnx.save(model, tmp_path / "bad.onnx")
    capfd.readouterr()
    with pytest.raises(InputError, match=f"bad.onnx: {runtime} can't load it"):
        Detector(tmp_path / "bad.onnx", runtime=runtime)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("place", ["weight", "sparse weight", "constant"])
def test_weights_in_other_files_are_refused(exports, place, tmp_path):
    model = onnx.load(exports(NAME))
    tensor = {
        "weight": lambda: model.graph.initializer[0],
        "sparse weight": lambda: model.graph.sparse_initializer.add().values,
        "constant": lambda: model.graph.node.add().attribute.add().t,
    }[place]()
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="keeps weights in other files"):
        Detector(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(config=NAME), "takes no config"),
        (dict(device="mps"), "can't run on mps"),
        (dict(device="cuda", runtime="openvino"), "can't run on cuda"),
        (dict(runtime="tensorrt"), "must be openvino or onnxruntime"),
        (dict(precision="bf16", runtime="onnxruntime"), "only OpenVINO"),
        (dict(precision="fp16"), "must be fp32 or bf16"),
        (dict(short_side=0), "whole number from 1"),
    ],
)
def test_settings_that_cannot_apply_are_refused(exports, settings, message):
    with pytest.raises(InputError, match=message):
        Detector(exports(NAME), **settings)


def test_each_kind_of_file_is_refused_where_only_the_other_serves(checkpoints, exports):
    with pytest.raises(InputError, match="only for an exported"):
        Detector(checkpoints(NAME), runtime="openvino")
    with pytest.raises(InputError, match="needs its checkpoint"):
        load_model(exports(NAME))


# The runtimes


def test_the_runtime_that_is_installed_is_used(exports, monkeypatch):
    monkeypatch.setattr(runtimes, "find_spec", lambda name: name == "onnxruntime")
    assert len(Detector(exports(NAME))(IMAGES[0]))
    with pytest.raises(InputError, match="pip install openvino"):
        Detector(exports(NAME), runtime="openvino")


def test_a_few_pictures_go_to_the_runtime_that_starts_sooner(
    exports, shapes, tmp_path, monkeypatch
):
    chosen = []

    def load(path, runtime, *settings, **tensors):
        chosen.append(runtime)
        return load_network(path, "onnxruntime", **tensors)

    monkeypatch.setattr("dab_mm.apis.predictor.load_network", load)
    picture = shapes / "images/val_0.png"
    runs = (
        [picture],
        [picture.parent],
        [picture, "--precision=bf16"],
        [picture, "--runtime=openvino"],
    )
    for number, arguments in enumerate(runs):
        main(["detect", *map(str, [exports(NAME), *arguments]), f"--out={tmp_path}/{number}"])
    assert chosen == ["onnxruntime", None, None, "openvino"]


@given(st.lists(st.integers(1, 70), min_size=1, max_size=40))
def test_shapes_are_seldom_compiled_for_and_a_lasting_one_always_is(run_lengths):
    shapes = [dict(images=(side,)) for side, count in enumerate(run_lengths) for _ in range(count)]
    steady = SteadyShapes()
    compiled_for = [shape if steady.update(shape) else {} for shape in shapes]
    assert compiled_for[0] == shapes[0]
    assert len({shape["images"] for shape in compiled_for if shape}) <= 1 + np.log2(len(shapes))
    assert [steady.update(dict(images=(99,))) for _ in range(200)][-1]


@pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")
def test_it_starts_without_pytorch_scipy_or_telemetry(exports, tmp_path):
    """The real runtimes run under stand-ins, which stop the process before anything is sent."""
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    code = """
import os, sys, numpy, dab_mm

class Watch:
    def find_spec(name, *_):
        if name.startswith("onnxruntime.") and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            raise SystemExit("telemetry is on")

sys.meta_path.insert(0, Watch)
assert len(dab_mm.Detector(sys.argv[1], runtime="onnxruntime")(numpy.zeros((64, 64, 3), "uint8")))
del sys.modules["openvino_telemetry"]  # so that each runtime must see to it for itself
dab_mm.Detector(sys.argv[1], runtime="openvino")
assert not {"torch", "mmcv", "mmdet", "mmengine", "scipy"} & sys.modules.keys()
"""
    environment = dict(os.environ, HOME=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [tmp_path, ROOT]))
    for name in ("ORT_DISABLE_TELEMETRY", "CI", "XDG_CACHE_HOME"):
        environment.pop(name, None)
    subprocess.run([sys.executable, "-c", code, exports(NAME)], env=environment, check=True)
    assert not [*tmp_path.glob("intel"), *tmp_path.rglob("deviceid")]
