"""``dab-mm export --int8``: the quantised file, the choice of images, and the command."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from dab_mm import evaluate
from dab_mm.cli import main
from dab_mm.commands import int8_data
from dab_mm.commands.int8 import Comparison, export_int8
from dab_mm.commands.int8_data import Int8Data, choose_data
from dab_mm.data.mot_sequences import read_sequences
from dab_mm.errors import InputError
from dab_mm.exported.description import Description, Preprocessing
from dab_mm.exported.runtimes import RUNTIMES, load_network

INSTALLED_RUNTIMES = [name for name in RUNTIMES if find_spec(name)]
DEPTH = 32


@pytest.fixture(scope="module")
def onnx():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnx")


def pictures(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, 24, 32, 3), dtype=np.uint8)


def write_network(onnx, path):
    """A stem, a residual block that uses its weights twice, as a tracker does, and a neck."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        network (float[B, 3, H, W] images, bool[B, H, W] padding) => (float[B, D, H, W] neck) {
            [a] stem = Conv(images, "model.backbone.stem")
            [b] x = Relu(stem)
            [c] first = Conv<pads = [1, 1, 1, 1]>(x, "model.backbone.block")
            [d] normed = BatchNormalization(first, gain, shift, shift, gain)
            [e] hidden = Relu(normed)
            [f] second = Conv<pads = [1, 1, 1, 1]>(hidden, "model.backbone.block")
            [g] summed = Add(second, x)
            [h] features = Relu(summed)
            [i] neck = Conv(features, "model.neck")
        }""")
    random = np.random.default_rng(0)
    weights = {
        "model.backbone.stem": random.normal(size=(DEPTH, 3, 1, 1)),
        "model.backbone.block": random.normal(size=(DEPTH, DEPTH, 3, 3)) / 17,
        "gain": random.uniform(0.5, 2, DEPTH),
        "shift": random.normal(size=DEPTH),
        "model.neck": np.eye(DEPTH)[..., None, None],
    }
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    preprocessing = Preprocessing("BGR", [0] * 3, [255] * 3, None)
    description = Description(["thing"], preprocessing, "sigmoid", appearance="features")
    onnx.helper.set_model_props(model, description.to_metadata())
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


@pytest.fixture(scope="module")
def files(onnx, tmp_path_factory):
    """A small network, in float32 and in int8."""
    from dab_mm.exported.int8 import quantise

    folder = tmp_path_factory.mktemp("int8")
    source, out = write_network(onnx, folder / "float.onnx"), folder / "int8.onnx"
    assert quantise(source, out, iter(pictures(8))) == 2
    return source, out


def run(path, runtime, **options):
    """On other pictures, and of another size, than the file was calibrated on."""
    images = pictures(3, seed=1).transpose(0, 3, 2, 1).astype("f") / 255
    padding = np.zeros(images[:, 0].shape, bool)
    return load_network(path, runtime, **options)(dict(images=images, padding=padding))


@pytest.mark.parametrize("runtime", INSTALLED_RUNTIMES)
def test_the_file_gives_nearly_the_same_maps(files, runtime):
    expected, found = (run(path, runtime)["neck"] for path in files)
    assert 0 < np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("runtime", INSTALLED_RUNTIMES)
def test_the_trackers_tensor_keeps_its_name_and_its_relu(files, runtime):
    expected, found = (run(path, runtime, extra_outputs=["features"])["features"] for path in files)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_only_the_backbone_after_its_stem_is_quantised_and_no_product_can_saturate(onnx, files):
    graph = onnx.load(files[1]).graph
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    kernels = {name: x for name, x in tensors.items() if x.ndim == 4}
    in_float = {name for name, x in kernels.items() if x.dtype == np.float32}
    assert in_float == {"model.backbone.stem", "model.neck"}
    for name in kernels.keys() - in_float:
        assert kernels[name].dtype == np.int8
        assert 2 * 255 * int(abs(kernels[name]).max()) < 2**15
    assert "BatchNormalization" not in {node.op_type for node in graph.node}


def test_the_file_keeps_its_inputs_outputs_and_metadata(onnx, files):
    original, quantised = map(onnx.load, files)
    onnx.checker.check_model(quantised)
    assert quantised.graph.input == original.graph.input
    assert quantised.graph.output == original.graph.output
    assert quantised.opset_import == original.opset_import
    assert all(entry in quantised.metadata_props for entry in original.metadata_props)


def test_corrected_biases_take_back_the_shift_of_each_channel(files, tmp_path, monkeypatch):
    from dab_mm.exported import int8

    monkeypatch.setattr(int8, "_correct_biases", lambda *_: None)
    int8.quantise(files[0], tmp_path / "plain.onnx", pictures(8))
    paths = *files, tmp_path / "plain.onnx"
    true, corrected, plain = (run(path, "onnxruntime")["neck"].mean((0, 2, 3)) for path in paths)
    assert abs(corrected - true).mean() < abs(plain - true).mean() / 3


def test_what_cannot_be_quantised_is_refused(files, tmp_path):
    from dab_mm.exported.int8 import quantise

    with pytest.raises(InputError, match=r"int8\.onnx: its backbone has no float32 convolutions"):
        quantise(files[1], tmp_path / "again.onnx", pictures(1))
    with pytest.raises(InputError, match="no image to calibrate on"):
        quantise(files[0], tmp_path / "blind.onnx", [])


def scored_images(chosen):
    (subject,) = chosen.score.args
    if isinstance(subject, list):
        return {image for clip in subject for image in clip.images}
    return {str(subject.image_path(id)) for id in subject.imgs}


@pytest.mark.parametrize(
    ("data", "part", "counts"),
    [
        ("shapes", "", (8, 4)),
        ("shapes", "annotations/train.json", (2, 6)),
        ("moving_shapes", "", (8, 8)),
        ("moving_shapes", "train", (4, 4)),
        ("moving_shapes", "val/c", (2, 2)),
    ],
)
def test_no_image_is_both_calibrated_on_and_scored(data, part, counts, request):
    chosen = choose_data(request.getfixturevalue(data) / part)
    assert (len(chosen.calibration), len(scored_images(chosen))) == counts
    assert chosen.num_scored == chosen.num_scorable == counts[1]
    assert not scored_images(chosen) & set(map(str, chosen.calibration))
    if not part:
        assert all("train" in str(path.parts[-4:]) for path in chosen.calibration)


def test_cocovid_is_scored_as_the_same_clip_in_motchallenges_format(
    checkpoints, moving_shapes, tmp_path
):
    folder = shutil.copytree(moving_shapes / "val/c", tmp_path / "c")
    (clip,) = read_sequences(folder)
    images = [
        dict(id=frame, frame_id=frame, video_id=1, file_name=f"img1/{Path(image).name}")
        for frame, image in zip(clip.frames, clip.images, strict=True)
    ]
    boxes = [
        dict(id=id, image_id=frame, instance_id=track, category_id=category, bbox=box.tolist())
        for id, (frame, track, category, box) in enumerate(
            clip.truth[["frame", "id", "category", "box"]].tolist()
        )
    ]
    categories = [dict(id=id, name=name) for id, name in clip.info.class_names.items()]
    contents = dict(images=images, annotations=boxes, categories=categories)
    labels = folder / "clip.json"
    labels.write_text(json.dumps(contents | dict(videos=[dict(id=1, name="c")])))

    found, expected = choose_data(labels), choose_data(folder)
    assert found.calibration == expected.calibration
    assert scored_images(found) == scored_images(expected)
    model = str(checkpoints("transcenter_demo"))
    assert found.score(model, None) == expected.score(model, None)


@pytest.mark.parametrize(("data", "num_scorable"), [("shapes", 4), ("moving_shapes", 8)])
def test_the_work_is_capped(data, num_scorable, request, monkeypatch):
    monkeypatch.setattr(int8_data, "MAX_CALIBRATED", 3)
    monkeypatch.setattr(int8_data, "MAX_SCORED", 2)
    chosen = choose_data(request.getfixturevalue(data))
    assert len(set(chosen.calibration)) == 3
    assert (len(scored_images(chosen)), chosen.num_scorable) == (2, num_scorable)


@pytest.mark.parametrize(
    ("metric", "score", "verdict"),
    [
        ("AP", 49.6, "int8 changes AP by -0.4 points."),
        ("AP", 53.0, "int8 changes AP by +3.0 points."),
        ("HOTA", 47.5, "Warning: int8 loses 2.5 points of HOTA, which is a large loss."),
    ],
)
def test_a_large_loss_is_said_plainly(metric, score, verdict):
    text = str(Comparison({metric: 50}, {metric: score}, Int8Data([], None, 500, 700), 2))
    assert text.splitlines()[-1].startswith(verdict)
    assert "500 of 700" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--int8"], "--int8 needs --data"),
        (["--data", "."], "--data is only for --int8"),
        (["--int8", "--data", "absent"], "absent: no such folder"),
        (["--int8", "--data", "."], "has no labels"),
    ],
)
@pytest.mark.usefixtures("onnx")
def test_bad_options_are_refused_before_the_model_is_read(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["export", "absent.pth", "model.onnx", *flags])
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("onnx")
def test_other_classes_are_refused_before_the_export(checkpoints, shapes, tmp_path, monkeypatch):
    labels = shutil.copytree(shapes, tmp_path / "data") / "annotations/val.json"
    contents = json.loads(labels.read_text())
    for category in contents["categories"]:
        category["name"] += " fish"
    labels.write_text(json.dumps(contents))
    monkeypatch.delattr("dab_mm.commands.export.export")
    with pytest.raises(InputError, match="doesn't fit"):
        export_int8(str(checkpoints("dab_detr_finetune")), tmp_path / "model.onnx", labels)


def test_the_scores_are_those_of_eval(exports, shapes, tmp_path):
    """A training image is damaged, which costs only that image."""
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "images/train_0.png").write_text("no picture")
    source, out = exports("dab_detr_finetune"), tmp_path / "model.onnx"
    comparison = export_int8(str(source), out, data)
    assert comparison.int8 == evaluate(data, out)
    assert "calibrated on 7 images, and scored on 4 others" in str(comparison)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["detr_r50", "dab_dinov2_finetune", "transcenter_r18_finetune", "transcenter_v2_mot17"]
)
@pytest.mark.usefixtures("onnx")
def test_every_kind_of_checkpoint(name, checkpoints, shapes, moving_shapes, tmp_path, capsys):
    data, metric = (moving_shapes, "HOTA") if "transcenter" in name else (shapes, "AP")
    out = tmp_path / "model.onnx"
    main(["export", str(checkpoints(name)), str(out), "--int8", "--data", str(data)])
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| int8"))
    assert row.split("|")[2].strip() == f"{evaluate(data, out)[metric]:.1f}"
    assert np.isfinite(evaluate(data, out, runtime="onnxruntime")[metric])
